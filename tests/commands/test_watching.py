"""What a person sees: the help, and the live line."""

import fcntl
import os
import pty
import re
import struct
import subprocess
import sys
import termios

import pytest

from MaxText import cli
from MaxText.pyconfig.config import OWNERS
from tests import kit

COMMANDS = sorted(path.stem for path in (kit.ROOT / "MaxText" / "commands").glob("[!_]*.py"))


@pytest.mark.parametrize("command", COMMANDS)
def test_the_help_has_the_main_keys(command, capsys):
    assert cli.main([command, "--help"]) == 0
    keys = re.findall(r"(?m)^  (\w+)=", capsys.readouterr().out.split("Main keys")[1])
    assert len(keys) >= 3 and set(keys) <= OWNERS.keys()


@pytest.mark.slow
def test_a_terminal_gets_one_live_line_and_few_step_lines(tmp_path):
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, 100, 0, 0))
    command = [sys.executable, "-m", "MaxText", "train", *kit.arguments(kit.run_keys(tmp_path, log_period=4))]
    variables = os.environ | {"XLA_FLAGS": kit.xla_flags.for_cpu(1)}
    with subprocess.Popen(command, cwd=kit.ROOT, env=variables, stdout=theirs, stderr=theirs) as process:
        os.close(theirs)
        output = b""
        with open(ours, "rb", buffering=0) as terminal, pytest.raises(OSError, match="Input/output"):
            while True:
                output += terminal.read(4096)
    text = output.decode()
    assert process.returncode == 0, text
    assert re.findall(r"completed step: (\d+)", text) == ["0", "4", "5"]
    assert re.search(r"\rstep \d/6  loss \d\.\d+  lr \S+e-0\d  grad [\d.]+  \S+ tok/s/dev  \S+ left", text)
