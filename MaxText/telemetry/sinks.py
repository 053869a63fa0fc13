"""Places that metrics are written to."""

import json
import os
from pathlib import Path
from typing import Protocol

Record = dict[str, float]


class Sink(Protocol):
    def write(self, step: int, record: Record) -> None: ...

    def flush(self) -> None: ...

    def close(self) -> None: ...


class JsonLinesSink:
    """Drops what an earlier attempt wrote from `first_step` on, so that each step appears once."""

    def __init__(self, path: Path, run_name: str, first_step: int) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self._file, self._run_name, kept = path.open("a+b"), run_name, 0
        self._file.seek(0)
        for line in self._file if first_step else ():
            if not line.endswith(b"\n") or json.loads(line)["step"] >= first_step:
                break
            kept += len(line)
        self._file.truncate(kept)
        self._file.seek(0, os.SEEK_END)

    def write(self, step: int, record: Record) -> None:
        self._file.write(json.dumps(record | {"step": float(step), "run_name": self._run_name}).encode() + b"\n")

    def flush(self) -> None:
        self._file.flush()

    def close(self) -> None:
        self._file.close()


class TensorBoardSink:
    def __init__(self, folder: str, first_step: int) -> None:
        from tensorboardX import SummaryWriter

        self._writer = SummaryWriter(folder, purge_step=first_step, max_queue=4096)

    def write(self, step: int, record: Record) -> None:
        for name, value in record.items():
            self._writer.add_scalar(name, value, step)

    def flush(self) -> None:
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()
