"""Kills a run again and again, and checks that it ends exactly as the unbroken run does.

    python -m tests.chaos FOLDER [--kills 50] [--seed 0]

Half of the kills hit a run of one process, half a run of two. Every attempt is forked from this process, which has
imported JAX but never starts it. An audit hook in the attempt follows its file operations, and sends SIGKILL at a
drawn one, so the product needs no hook of its own. Between attempts, the token cache is damaged now and then, and the
corpus is changed for one start, which must be refused.
"""

import argparse
import collections
import contextlib
import gc
import importlib
import os
import random
import signal
import socket
import sys
import threading
import time
import traceback
from pathlib import Path

from tests import xla_flags

PHASES = ("start-up", "mid-step", "mid-save", "mid-cleanup")
PRELOADED = ("MaxText.commands.train", "MaxText.store.arrays")
FILE_EVENTS = {"open", "os.mkdir", "os.rename", "os.remove", "os.rmdir", "os.truncate", "shutil.rmtree"}


class Trap:
    """Lives in the first process of an attempt, and counts the moments that belong to its phase."""

    def __init__(self, phase, rng, run):
        self.phase = phase
        self.run = str(run)
        self.victim = None
        self.left = rng.randint(1, {"start-up": 6, "mid-step": 9, "mid-save": 60, "mid-cleanup": 10}[phase])
        # A delay also reaches the moments at which only compiled code is running.
        self.delay = rng.choice([0, rng.uniform(0, 0.01)])
        if phase == "mid-cleanup":  # It is over too soon.
            self.delay = 0
        self.removing = False

    def arm(self, victim):
        self.victim = victim
        self.output = sys.stdout
        sys.stdout = self
        sys.addaudithook(self.audit)

    def write(self, text):
        self.count("mid-step", text.startswith("completed step"))
        return self.output.write(text)

    def flush(self):
        self.output.flush()

    def audit(self, event, arguments):
        if event in FILE_EVENTS:
            path = str(arguments[0])
            self.removing |= event == "shutil.rmtree" and path.endswith(".removed")
            self.count("start-up", path.startswith(self.run))
            self.count("mid-save", path.startswith(self.run) and ".partial/" in path)
            self.count("mid-cleanup", self.removing and event in ("os.remove", "os.rmdir"))

    def count(self, phase, happened):
        if phase == self.phase and happened:
            self.left -= 1
            if self.left == 0 and self.delay:
                threading.Timer(self.delay, os.kill, (self.victim, signal.SIGKILL)).start()
            elif self.left == 0:
                os.kill(self.victim, signal.SIGKILL)


def fork(log, function):
    sys.stdout.flush()
    if pid := os.fork():
        return pid
    code = 1
    try:
        for stream in (1, 2):
            os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT), stream)
        code = function()
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        os._exit(code)


def attempt(keys, processes, log, trap=None, victim=0, exit_code=0):
    """Runs the job once. As a job controller would, ends the other process when one is killed."""
    import jax

    from MaxText import cli
    from tests import kit

    with socket.create_server(("127.0.0.1", 0)) as free:
        launcher = {"JAX_COORDINATOR_ADDRESS": f"127.0.0.1:{free.getsockname()[1]}", "JAX_PROCESS_COUNT": "2"}
    pids = {}

    def train(rank):
        if processes > 1:
            os.environ.update(launcher, JOB_COMPLETION_INDEX=str(rank))
        if trap and rank == 0:
            trap.arm(pids.get(victim, os.getpid()))
        code = cli.main(["train", *kit.arguments(keys | {"per_device_batch_size": kit.ROWS / processes})])
        if code == exit_code:
            jax.distributed.shutdown()
        return code

    for rank in reversed(range(processes)):
        pids[rank] = fork(log, lambda rank=rank: train(rank))
    if not trap:
        codes = [os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for pid in pids.values()]
        assert set(codes) == {exit_code}, f"exit codes {codes}; see {log}"
        return
    code = os.waitstatus_to_exitcode(os.waitpid(pids.pop(victim), 0)[1])
    for pid in pids.values():
        time.sleep(0.1)
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
    assert code == -signal.SIGKILL, f"the attempt ended with {code} before the kill in {trap.phase}; see {log}"


def damage_the_cache(folder, rng):
    """Flips a bit in one of its files, cuts one, or removes one."""
    path = rng.choice(sorted(path for path in folder.glob("token_cache/*/*") if path.stat().st_size))
    content = bytearray(path.read_bytes())
    content[rng.randrange(len(content))] ^= 1
    path.write_bytes(rng.choice([content, content, content[: len(content) // 2], b""]))


@contextlib.contextmanager
def changed(corpus):
    """Swaps one word for another of its length."""
    content = corpus.read_bytes()
    corpus.write_bytes(content.replace(b"warp", b"weft", 1))
    yield
    corpus.write_bytes(content)


def compare(straight, killed, steps):
    from tests import kit, mishaps

    def arrays(run):
        return {name: array.tobytes() for name, array in mishaps.arrays(run / "checkpoints" / str(steps - 1)).items()}

    assert [step for step, _ in kit.metric(killed)] == list(range(steps))
    assert kit.metric(killed) == kit.metric(straight)
    expected = arrays(straight)
    assert len(expected) > 20
    assert arrays(killed) == expected
    return 0


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    os.environ.update(
        JAX_PLATFORMS="cpu",
        XLA_FLAGS=xla_flags.for_cpu(),
        JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0",
    )
    for name in PRELOADED:
        importlib.import_module(name)
    from tests import kit

    gc.freeze()  # Or every attempt would walk, and so copy, all that was imported.
    folder = options.folder.resolve()
    rng = random.Random(options.seed)
    folder.mkdir(parents=True, exist_ok=True)
    kit.write_corpus(folder / "corpus.jsonl", documents=200)
    for processes, kills in ((1, options.kills - options.kills // 2), (2, options.kills // 2)):
        steps = 15 * kills + 15
        log = folder / f"{processes}.log"
        shared = kit.run_keys(folder, grain_train_files=folder / "corpus.jsonl", steps=steps, dropout_rate=0.1)
        shared |= {"skip_step_on_spikes": True, "max_num_checkpoints_to_keep": 1, "log_period": 2}
        straight, killed = (shared | {"run_name": f"{name}{processes}"} for name in ("straight", "killed"))
        attempt(straight, processes, log)
        phases = [PHASES[index % len(PHASES)] for index in range(kills)]
        rng.shuffle(phases)
        faults = collections.Counter(phases)
        for number, phase in enumerate(phases):
            if number % 3 == 1:
                damage_the_cache(folder, rng)
                faults["damaged cache"] += 1
            if number % 4 == 3 and any((folder / killed["run_name"]).glob("checkpoints/*[0-9]")):
                with changed(folder / "corpus.jsonl"):
                    attempt(killed | {"token_cache_dir": folder / "other_cache"}, processes, log, exit_code=2)
                faults["changed data"] += 1
            trap = Trap(phase, rng, folder / killed["run_name"])
            attempt(killed | {"checkpoint_period": 3}, processes, log, trap, rng.randrange(processes))
        attempt(killed, processes, log)
        runs = folder / straight["run_name"], folder / killed["run_name"]
        status = os.waitpid(fork(log, lambda runs=runs, steps=steps: compare(*runs, steps)), 0)[1]
        assert status == 0, f"the runs differ; see {log}"
        resumes = log.read_text().count("resuming at step")
        print(f"{processes} process(es): {dict(faults)}, {resumes} resumes, {steps} steps: equal")


if __name__ == "__main__":
    main()
