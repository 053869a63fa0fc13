import os
import platform
import subprocess
import sys

import pytest

from MaxText.parallel import host_memory
from tests import kit

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc's allocator is tuned")

KEPT_MIB = """
import sys, psutil
from MaxText.parallel import heap
heap.keep_freed_memory()
heap.make_room_for(int(float(sys.argv[1]) * psutil.virtual_memory().available))
before = psutil.Process().memory_info().rss
block = b"x" * (128 << 20)
del block
print((psutil.Process().memory_info().rss - before) >> 20)
"""


@pytest.fixture(autouse=True)
def untuned(monkeypatch):
    for name in [name for name in os.environ if name.startswith("MALLOC_")]:
        monkeypatch.delenv(name)


@pytest.mark.parametrize(
    ("share_of_memory", "variables", "kept"),
    [(0.01, {}, True), (0.5, {}, False), (0.01, {"MALLOC_ARENA_MAX": "2"}, False)],
)
def test_freed_memory_is_kept_unless_it_is_scarce_or_the_user_decides(share_of_memory, variables, kept):
    command = [sys.executable, "-c", KEPT_MIB, str(share_of_memory)]
    output = subprocess.check_output(command, cwd=kit.ROOT, env=os.environ | variables, text=True)
    assert (int(output.split()[-1]) > 100) == kept


def test_a_run_says_when_memory_is_tight(tmp_path, monkeypatch, capsys):
    kit.train(tmp_path, steps=1)
    assert "memory is tight" not in capsys.readouterr().out
    monkeypatch.setattr(host_memory, "available", lambda: 1000)
    kit.train(tmp_path, run_name="tight", steps=1)
    assert "memory is tight" in capsys.readouterr().out
