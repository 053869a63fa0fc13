"""Writes token files and containers as their own libraries lay them out."""

import csv
import gzip
import io
import itertools
import json
import struct
import tarfile

import numpy as np


def flat(docs, dtype="<u2"):
    return b"".join(np.asarray(ids, dtype).tobytes() for ids in docs)


def llmc(path, ids, dtype="<u2"):
    magic, version = {"<u2": (20240520, 1), "<u4": (20240801, 7)}[dtype]
    path.write_bytes(struct.pack("<3i", magic, version, len(ids)).ljust(1024, b"\0") + flat([ids], dtype))


def dolma(path, docs, dtype="<u4"):
    path.write_bytes(flat(docs, dtype))
    bounds = itertools.pairwise([0, *itertools.accumulate(map(len, docs))])
    with gzip.open(path.with_suffix(".csv.gz"), "wt", newline="") as file:
        csv.writer(file).writerows((start, end, "a, b", "source.jsonl", 1) for start, end in bounds)


def datatrove(path, docs, dtype="<u2"):
    path.write_bytes(flat(docs, dtype))
    ends = list(itertools.accumulate(map(len, docs)))
    path.with_suffix(".ds.index").write_bytes(flat([ends], "<u8"))
    path.with_suffix(".ds.metadata").write_text(f"gpt2|{np.dtype(dtype).itemsize}\n{ends[-1]}\n{ends[-1]} T")


def arrow(path, columns, footer=False, batch_rows=3):
    import pyarrow.ipc

    table = pyarrow.table(columns)
    with (pyarrow.ipc.new_file if footer else pyarrow.ipc.new_stream)(str(path), table.schema) as writer:
        writer.write_table(table, max_chunksize=batch_rows)


def tar(path, members):
    with tarfile.open(path, "w:gz" if path.name.endswith("gz") else "w") as archive:
        for name, content in members:
            info = tarfile.TarInfo(name)
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))


def mds(folder, shards, encoding="str", compression=None):
    """Each shard is a list of the bytes of the column `text`, which follows a number of fixed size."""
    import pyarrow

    folder.mkdir(parents=True, exist_ok=True)
    config = {"column_names": ["id", "text"], "column_encodings": ["int", encoding], "column_sizes": [8, None]}
    entries = []
    for index, cells in enumerate(shards):
        rows = [struct.pack("<Iq", len(cell), number) + cell for number, cell in enumerate(cells)]
        head = json.dumps(config).encode()
        offsets = list(itertools.accumulate(map(len, rows), initial=4 * (len(rows) + 2) + len(head)))
        content = flat([[len(rows)], offsets], "<u4") + head + b"".join(rows)
        raw = stored = {"basename": f"shard.{index:05d}.mds", "bytes": len(content)}
        if compression:
            content = pyarrow.compress(content, {"br": "brotli", "gz": "gzip"}.get(compression, compression), True)
            stored = {"basename": f"{raw['basename']}.{compression}", "bytes": len(content)}
        (folder / stored["basename"]).write_bytes(content)
        entry = {"format": "mds", "compression": compression, "samples": len(rows), "raw_data": raw}
        entries.append(config | entry | {"zip_data": stored if compression else None})
    (folder / "index.json").write_text(json.dumps({"shards": entries, "version": 2}))


def mds_array(ids):
    """Returns ids in the encoding `ndarray:int32`: one dimension whose size takes a byte, the size, and the values."""
    return bytes([1 << 2, len(ids)]) + flat([ids], "<i4")
