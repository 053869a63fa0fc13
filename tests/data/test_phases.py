"""Each source keeps its place when the mixture, the batch or the length changes. Every id of the corpus occurs once."""

import collections
import itertools
import json

import numpy as np
import pytest

from MaxText.data.batch import BatchWithState
from MaxText.data.build.loaders import open_phases
from MaxText.data.phased import PhaseData, PhasedBatches
from MaxText.training.phases import plan_phases
from tests.chat import material, test_records
from tests.data import samples
from tests.data.samples import CACHED, MODES, STREAMED

NAMES = ("a", "b", "c")
IDS = 4000  # Of each source.


class AllHosts:
    """Several hosts' readers in step. A batch's state is that of them all."""

    def __init__(self, source, hosts, rows, states):
        self.steps = samples.host_parts(source, hosts, states, rows)

    def __next__(self):
        parts = next(self.steps)
        states = json.loads(json.dumps([part.state_to_save() for part in parts]))
        return BatchWithState(samples.joined(parts), {"hosts": states}, parts[0].metrics, all(p.ended for p in parts))

    def close(self):
        pass


def read(folder, keys, count, hosts=1, step=0, states=()):
    config = samples.config(folder, **{"per_device_batch_size": 4, "steps": 10_000, "vocab_size": 3 * IDS} | keys)
    phases, plans, _ = plan_phases(config, devices=1)
    opened = open_phases([phase.config for phase in phases], plans)
    readers = [
        PhaseData(
            phase.start, lambda states, d=data, p=plan: AllHosts(d.train, hosts, p.rows, states), phase.restarts_data
        )
        for phase, data, plan in zip(phases, opened, plans, strict=True)
    ]
    batches = PhasedBatches(readers, step, states, gather=lambda state: state["hosts"])
    return list(itertools.takewhile(lambda loaded: not loaded.ended, itertools.islice(batches, count)))


def targets(steps):
    return np.concatenate([loaded.batch.targets[loaded.batch.loss_weights > 0] for loaded in steps])


def shares(steps):
    return np.bincount(targets(steps) // IDS, minlength=3) / len(targets(steps))


@pytest.fixture(scope="module")
def ledger(tmp_path_factory):
    """Gives the keys of a mixture with these weights, and has each source's documents."""
    folder = tmp_path_factory.mktemp("ledger")
    rng = np.random.default_rng(0)
    documents = {}
    for index, name in enumerate(NAMES):
        cuts = np.sort(rng.choice(np.arange(2, IDS, 2), IDS // 12, replace=False))
        documents[name] = [part.tolist() for part in np.split(np.arange(index * IDS, (index + 1) * IDS), cuts)]
        samples.write(folder / name, "ids.jsonl", 3, documents[name])

    def mixture(**weights):
        return [{"name": name, "files": str(folder / name), "weight": weight} for name, weight in weights.items()]

    mixture.documents = documents
    mixture.keys = {"tokenize_train_data": False}
    return mixture


def reweighted(ledger):
    """Reweights, adds c and pauses a, doubles the batch, and takes a up again."""
    return ledger.keys | {
        "data_mixture": ledger(a=3, b=1),
        "phases": [
            {"start_step": 50, "data_mixture": [{"name": "a", "weight": 1}, {"name": "b", "weight": 3}]},
            {"start_step": 100, "data_mixture": ledger(c=1, b=1)},
            {"start_step": 150, "per_device_batch_size": 8, "data_mixture": ledger(a=1, b=0, c=1)},
        ],
    }


@MODES
def test_no_token_comes_twice_and_each_phase_has_its_shares(tmp_path, ledger, mode):
    steps = read(tmp_path, reweighted(ledger) | mode, 180)
    assert max(collections.Counter(targets(steps).tolist()).values()) == 1
    wanted = [[0.75, 0.25, 0], [0.25, 0.75, 0], [0, 0.5, 0.5], [0.5, 0, 0.5]]
    for start, own in zip(range(0, 200, 50), wanted, strict=True):
        np.testing.assert_allclose(shares(steps[start : start + 50]), own, atol=0.03)
        assert (shares(steps[start : start + 50]) == 0).tolist() == [share == 0 for share in own]
    assert [len(steps[step].batch.inputs) for step in (149, 150)] == [4, 8]
    assert [loaded.metrics["learning/phase"] for loaded in steps[49:51]] == [0, 1]

    counted = np.bincount(targets(steps) // IDS)
    assert steps[-1].metrics["data/tokens"] == counted.sum()
    assert [steps[-1].metrics[f"data/tokens/{name}"] for name in "ac"] == [counted[0], counted[2]]


@MODES
def test_an_epoch_that_spans_phases_has_every_token_once(tmp_path, ledger, mode):
    keys = reweighted(ledger) | mode | {"num_epoch": 1}
    keys["phases"][-1]["data_mixture"] = ledger(a=1, b=1, c=1)
    steps = read(tmp_path, keys, 1000, hosts=2)
    assert samples.pairs(loaded.batch for loaded in steps) == samples.pairs_of(sum(ledger.documents.values(), []))


@MODES
def test_a_source_begins_again_only_when_its_epoch_is_over(tmp_path, ledger, mode):
    keys = reweighted(ledger) | mode
    seen = targets(read(tmp_path, keys, 330))
    for index in (0, 2):
        own = seen[seen // IDS == index].tolist()
        before_any_repeat = next(
            count for count in range(len(own)) if own[count] in set(own[max(count - IDS, 0) : count])
        )
        epoch = sum(len(ids) - 1 for ids in ledger.documents[NAMES[index]])
        # Each stream has its own share of an epoch, and some end theirs a little sooner.
        buffered = 0 if mode is CACHED else (STREAMED["shuffle_buffer_size"] + 8) * samples.LENGTH * 2
        assert epoch - buffered <= before_any_repeat <= epoch


@MODES
def test_a_resume_near_any_boundary_gets_the_same_batches_on_other_hosts(tmp_path, ledger, mode):
    keys = ledger.keys | mode | {"data_mixture": ledger(a=3, b=1)}
    keys["phases"] = [
        {"start_step": 3, "data_mixture": ledger(b=1, c=1), "per_device_batch_size": 8},
        {"start_step": 6, "data_mixture": ledger(a=1, c=2), "max_target_length": 12},
        {"start_step": 8, "restart_data": True},
    ]
    straight = read(tmp_path, keys, 11, hosts=2)
    for step in range(1, 10):
        resumed = read(tmp_path, keys, 11 - step, (1, 4)[step % 2], step, straight[step - 1].state["hosts"])
        for got, wanted in zip(resumed, straight[step:], strict=True):
            np.testing.assert_array_equal(got.batch, wanted.batch)
            assert got.metrics["data/tokens"] == wanted.metrics["data/tokens"]


@MODES
def test_restart_data_replays_the_start_while_the_count_goes_on(tmp_path, ledger, mode):
    keys = ledger.keys | mode | {"data_mixture": ledger(a=1, b=1), "phases": [{"start_step": 4, "restart_data": True}]}
    steps = read(tmp_path, keys, 8)
    np.testing.assert_array_equal([loaded.batch for loaded in steps[:4]], [loaded.batch for loaded in steps[4:]])
    assert steps[7].metrics["data/tokens"] == 2 * steps[3].metrics["data/tokens"]


def lengths(*changes):
    return {"phases": [{"start_step": step, "max_target_length": length} for step, length in changes]}


@pytest.mark.parametrize(
    "keys",
    [{}, {"packing": False}, {"mask_across_documents": False}, {"enable_data_shuffling": False}, STREAMED],
    ids=["packed", "unpacked", "joined", "unshuffled", "streamed"],
)
def test_other_lengths_finish_an_epoch_before_any_token_comes_again(tmp_path, ledger, keys):
    keys = ledger.keys | CACHED | keys | {"data_mixture": ledger(a=1), "num_epoch": 2}
    steps = read(tmp_path, keys | lengths((20, 20), (30, 6), (140, 16)), 1000)
    is_joined = "mask_across_documents" in keys
    epoch = sorted(sum((ids if is_joined else ids[1:] for ids in ledger.documents["a"]), []))[is_joined:]
    seen = targets(steps).tolist()
    assert sorted(seen) == sorted(2 * epoch)
    firsts = {ids[0] for ids in ledger.documents["a"]}
    assert all(before + 1 == token or token in firsts for before, token in samples.pairs(each.batch for each in steps))
    if keys["token_cache"]:  # Each stream has its own share of an epoch, and some end theirs a little sooner.
        assert sorted(seen[: len(epoch)]) == epoch
        passes = [loaded.metrics["data/passes/a"] for loaded in steps]
        assert passes == sorted(passes) and passes[-1] == pytest.approx(2)


def test_a_longer_row_gets_what_is_left_of_a_document_in_one_piece(tmp_path):
    keys, _ = samples.write(tmp_path / "data", "megatron", docs=[list(range(3 * IDS))])
    steps = read(tmp_path, keys | lengths((5, 64)), 30)
    assert np.mean([loaded.batch.segment_ids.max(axis=1) == 1 for loaded in steps[5:]]) > 0.8


@pytest.mark.parametrize("kind", ["use_sft", "use_dpo"])
def test_other_lengths_finish_an_epoch_of_conversations_or_pairs(tmp_path, kind):
    answers = {"completion": "x"} if kind == "use_sft" else {"chosen": "x", "rejected": "y"}
    files = material.write(tmp_path / "records.jsonl", [{"prompt": str(n)} | answers for n in range(200)])
    keys = test_records.KEYS | CACHED | {"use_sft": False, kind: True, "grain_train_files": files}
    steps = read(tmp_path, keys | lengths((5, 24), (9, 60)), 1000)
    found = test_records.spelled(loaded.batch for loaded in steps)
    assert len(found) == 200 * len(answers) and set(found.values()) == {1}


@pytest.mark.parametrize("sources", [1, 2])
def test_a_stream_that_is_smaller_than_the_shuffle_buffer_ends_an_epoch_before_it_repeats(tmp_path, ledger, sources):
    small = [list(range(2 * IDS + start, 2 * IDS + start + 10)) for start in range(0, 300, 10)]
    samples.write(tmp_path / "small", "ids.jsonl", docs=small)
    mixture = [{"name": "small", "files": str(tmp_path / "small")}, *ledger(a=3)][:sources]
    steps = read(tmp_path, ledger.keys | {"data_mixture": mixture, "token_cache": False}, 150)
    seen = targets(steps)
    epoch = sorted(token for ids in small for token in ids[1:])
    own = seen[seen >= 2 * IDS]
    epochs = own[: len(own) // len(epoch) * len(epoch)].reshape(-1, len(epoch))
    assert len(epochs) >= 3 and (np.sort(epochs) == epoch).all()
    assert (np.diff(epochs[1]) < 0).sum() > 8  # It is shuffled all the same.
