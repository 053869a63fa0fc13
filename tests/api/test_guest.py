"""`api` leaves the caller's process as it found it."""

import json
import os
import subprocess
import sys

import pytest

from tests import kit, xla_flags

HOST_PROGRAM = """
import ctypes, json, logging, os, signal, sys, threading
import jax

def large_blocks_are_mapped():
    '''True of glibc's allocator as it comes, and false of the one that the commands tune.'''
    libc = ctypes.CDLL(None)
    libc.malloc.restype = ctypes.c_void_p
    block = libc.malloc(2**28)
    size_field = ctypes.c_size_t.from_address(block - ctypes.sizeof(ctypes.c_size_t)).value
    libc.free(ctypes.c_void_p(block))
    return bool(size_field & 2)

def snapshot():
    loggers = {name: logging.getLogger(name) for name in ("", "jax", "asyncio", "absl")}
    return {
        "allocator": large_blocks_are_mapped(),
        **{f"logger {name}": repr((one.level, one.handlers, one.filters)) for name, one in loggers.items()},
        "hooks": repr((sys.excepthook, sys.unraisablehook, threading.excepthook, sys.stdout.errors, sys.path)),
        **{f"signal {number}": repr(signal.getsignal(number)) for number in signal.valid_signals()},
        **{f"jax {name}": repr(jax.config.values[name]) for name in settings},
        **{f"variable {name}": value for name, value in os.environ.items()},
    }

import absl.logging  # Its logger is of a class of its own, so it has to be the first to ask for it.
logging.basicConfig(level=logging.WARNING)
signal.signal(signal.SIGTERM, lambda *_: None)
os._exit = None
settings = list(jax.config.values)
before = snapshot()

from MaxText import api

keys = json.loads(sys.argv[1])
folder = api.train(dataset=["warp", "weft"], **keys).folder
api.load(folder, jax_cache_dir=keys["jax_cache_dir"]).generate(["w"], max_new_tokens=1)
try:
    api.train(**keys | {"grain_train_files": "absent"})
except api.Refusal:
    print(json.dumps([before, snapshot()]))
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="It looks into glibc's allocator.")
def test_training_loading_and_a_refusal_change_nothing_in_a_fresh_process(tmp_path):
    keys = kit.run_keys(tmp_path, dataset_type="auto", hardware="cpu", enable_tensorboard=True)
    variables = {name: value for name, value in os.environ.items() if name != "JAX_PLATFORMS"}  # hardware=cpu sets it.
    variables["XLA_FLAGS"] = xla_flags.for_cpu()
    command = [sys.executable, "-c", HOST_PROGRAM, json.dumps(keys)]
    result = subprocess.run(command, cwd=kit.ROOT, env=variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    before, after = json.loads(result.stdout.splitlines()[-1])
    assert {name: after.get(name) for name in before | after if before.get(name) != after.get(name)} == {}
    assert before["allocator"]
