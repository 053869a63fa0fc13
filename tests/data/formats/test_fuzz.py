"""A damaged binary file is read, or gets a short refusal that names it: no other error, and no crash."""

import random
import re

import pytest

from MaxText.errors import Refusal, RunFailure
from tests.data import samples

KINDS = [*samples.FLAT_FORMATS, "megatron", "litdata", "tfrecord", "arrow", "tar", "mds", "mds.zstd", "ids.mds"]
# Errors of these kinds mean that a reader took a damaged value for sound.
UNCHECKED = r"cannot be read: (Index|Key|Value|Type|Attribute|Overflow|Memory|ZeroDivision|Assertion)Error|: error:"


def damage(content, draws):
    place = draws.randrange(min(len(content), draws.choice([16, 128, 2048, len(content)])))
    return draws.choice(
        [
            content[:place],
            content[:place] + content[place + draws.randint(1, 8) :],
            content[:place] + draws.randbytes(1) + content[place + 1 :],
            content[:place] + bytes([content[place] ^ 1 << draws.randrange(8)]) + content[place + 1 :],
            content[:place] + draws.choice([b"\xff", b"\0"]) * 4 + content[place + 4 :],
        ]
    )


@pytest.mark.parametrize("rounds", [25, pytest.param(1500, marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("kind", KINDS)
def test_damage_gives_only_clear_refusals(tmp_path, kind, rounds):
    keys, _ = samples.write(tmp_path / "data", kind, docs=samples.documents([9, 2, 5, 3]))
    config = samples.config(tmp_path, num_epoch=1, token_cache=False, grain_worker_count=0, **keys)
    originals = {path: path.read_bytes() for path in sorted((tmp_path / "data").iterdir())}
    draws = random.Random(kind)
    refusals = []
    for _ in range(rounds):
        path = draws.choice(list(originals))
        path.unlink()  # A map of the old file may still be open.
        path.write_bytes(damage(originals[path], draws))
        try:
            samples.until_the_end(samples.open_data(config).train)
        except (Refusal, RunFailure) as error:
            refusals.append(str(error))
        path.unlink()
        path.write_bytes(originals[path])
    assert refusals
    for message in refusals:
        assert str(tmp_path / "data") in message
        assert len(message.replace(str(tmp_path), "")) < 500, message
        assert not re.search(UNCHECKED, message), message
