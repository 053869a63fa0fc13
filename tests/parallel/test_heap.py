import os
import platform
import subprocess
import sys
from unittest import mock

import pytest

from MaxText import cli
from MaxText.parallel import heap, host_memory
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
    def output(name):
        with kit.on_devices(1):
            assert cli.main(["train", *kit.arguments(kit.run_keys(tmp_path, run_name=name, steps=1))]) == 0
        return capsys.readouterr().out

    assert "memory is tight" not in output("roomy")
    monkeypatch.setattr(host_memory, "available", lambda: 1000)
    assert "memory is tight" in output("tight")


def test_the_api_and_the_server_leave_the_allocator_alone(tmp_path, monkeypatch):
    ctypes = mock.Mock()
    monkeypatch.setattr(heap, "ctypes", ctypes)
    kit.train(tmp_path, steps=1)
    run = ["run_name=run", f"base_output_directory={tmp_path}"]
    with kit.on_devices(1), mock.patch("uvicorn.Server"):
        assert cli.main(["serve", *run, "serve_port=0", "tokenizer_type=bytes"]) == 0
        assert not ctypes.CDLL.called
        assert cli.main(["inspect_data", *kit.arguments(kit.run_keys(tmp_path))]) == 0
    assert ctypes.CDLL.called


def test_unused_memory_is_released_although_it_is_kept():
    program = KEPT_MIB.replace("del block", "del block; heap.release_unused()")
    output = subprocess.check_output([sys.executable, "-c", program, "0.01"], cwd=kit.ROOT, text=True)
    assert int(output.split()[-1]) < 20


@pytest.mark.exhaustive
def test_a_longer_run_takes_no_more_memory(tmp_path):
    """The scores of this attention take 256 MiB, and the scratch space holds them several times."""
    shape = {"max_target_length": 2048, "per_device_batch_size": 4, "base_num_query_heads": 4, "scan_layers": False}

    def peak_mib(steps):
        keys = kit.run_keys(tmp_path, run_name=f"run{steps}", steps=steps, attention="dot_product", **shape)
        with kit.start("train", *kit.arguments(keys | {"enable_checkpointing": False})) as process:
            output = process.stdout.read()
            _, status, usage = os.wait4(process.pid, 0)
        assert status == 0, output
        return usage.ru_maxrss >> 10

    assert peak_mib(8) < peak_mib(1) + 256
