"""Corpora in which no pair of neighbouring tokens occurs twice, in every format, and ways to read them back."""

import collections
import csv
import gzip
import itertools
import json
import struct

import numpy as np

from MaxText import pyconfig
from MaxText.data.batch import Batch, HostShard
from MaxText.run.inputs.loader import implied_by_data, open_data

LENGTH, ROWS, BOS, EOS = 8, 4, 256, 257
TEXT_FORMATS = ["text", "jsonl", "jsonl.gz", "jsonl.zst", "csv", "parquet", "tfrecord", "arrayrecord", "tfds"]
ID_FORMATS = [
    "ids.jsonl",
    "ids.csv",
    "ids.parquet",
    "ids.tfrecord",
    "packed.jsonl",
    "megatron",
    "litdata",
    "litdata.zstd",
]
SIZES = [5 * LENGTH, 1, 2, 9, 3, 8, 17, 4, 7, 6, 2, 5, 3, 11]


def documents(sizes=SIZES, first=0):
    """Every id occurs once, and 0 is one of them. All are below 128, so they are also ASCII."""
    ids = (i for i in itertools.count(first) if i != 13)  # Text files lose a carriage return before a line feed.
    return [[next(ids) for _ in range(size)] for size in sizes]


def as_text(ids):
    return "".join(map(chr, ids))


def write(folder, kind, files=1, docs=None):
    """Returns the keys that read the corpus, and its documents as they should arrive."""
    folder.mkdir(parents=True, exist_ok=True)
    is_text = kind in TEXT_FORMATS or kind == "hf"
    docs = docs or documents(first=1 if kind in ("text", "csv", "ids.csv") else 0)  # A NUL byte marks a binary file.
    if kind == "text":
        docs = [sum(docs[index::files], []) for index in range(files)]
    keys = {"grain_train_files": str(folder)} | ({"tokenizer_type": "bytes"} if is_text else {})
    if kind == "tfds":
        keys = {"dataset_path": str(folder), "dataset_name": "web/en:1.0.0", "tokenizer_type": "bytes"}
        (folder := folder / "web" / "en" / "1.0.0").mkdir(parents=True)
    if kind == "hf":
        keys = {"hf_path": "json", "hf_train_files": f"{folder}/*.jsonl", "tokenizer_type": "bytes"}
    if kind.startswith(("ids.", "packed.")):
        keys["tokenize_train_data"] = False
    shares = [docs[index::files] for index in range(files)]
    if kind.startswith("litdata"):
        write_litdata(folder, shares, kind.endswith("zstd"))
        return keys, docs
    for index, share in enumerate(shares):
        name = f"web-train.tfrecord-{index:05d}-of-{files:05d}" if kind == "tfds" else f"part{index}.{kind}"
        cells = list(map(as_text, share)) if is_text else share
        _write_file(folder / name.replace(".hf", ".jsonl"), kind.removeprefix("ids."), cells)
    return keys, [[BOS, *ids, EOS] for ids in docs] if is_text else docs


def _write_file(path, kind, cells):
    lines = "".join(json.dumps({"id": number, "text": cell}) + "\n" for number, cell in enumerate(cells)).encode()
    if kind in ("jsonl", "hf", "text"):
        path.write_bytes(cells[0].encode() if kind == "text" else lines)
    elif kind == "jsonl.gz":
        path.write_bytes(gzip.compress(lines))
    elif kind == "jsonl.zst":
        import zstandard

        path.write_bytes(zstandard.compress(lines[:50]) + zstandard.compress(lines[50:]))
    elif kind == "packed.jsonl":
        rows = [cells[start : start + 3] for start in range(0, len(cells), 3)]
        bounds = [[0, *itertools.accumulate(map(len, row))] for row in rows]
        records = [
            {"text": [*sum(row, []), 7, 7], "cu_seqlens": [*ends, ends[-1], ends[-1] + 2, -1, -1]}
            for row, ends in zip(rows, bounds, strict=True)
        ]
        path.write_text("".join(json.dumps(record) + "\n" for record in records))
    elif kind == "csv":
        with open(path, "w", newline="") as file:
            csv.writer(file).writerows([("id", "text"), *enumerate(cells)])
    elif kind == "parquet":
        import pyarrow.parquet

        pyarrow.parquet.write_table(pyarrow.table({"text": cells}), path, row_group_size=3)
    elif kind == "arrayrecord":
        from array_record.python.array_record_module import ArrayRecordWriter

        writer = ArrayRecordWriter(str(path), "group_size:1")
        for cell in cells:
            writer.write(example(cell))
        writer.close()
    elif kind == "megatron":
        write_megatron(path, cells)
    else:
        from tensorboardX.record_writer import RecordWriter  # Event files are TFRecord files.

        writer = RecordWriter(str(path))
        for cell in cells:
            writer.write(example(cell))
        writer.close()


def example(cell):
    """A tf.train.Example with the feature `text`."""

    def varint(value):
        return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + varint(value >> 7)

    def field(number, content):
        return bytes([number << 3 | 2]) + varint(len(content)) + content

    feature = (
        field(1, field(1, cell.encode())) if isinstance(cell, str) else field(3, field(1, b"".join(map(varint, cell))))
    )
    return field(1, field(1, field(1, b"text") + field(2, feature)))


def write_megatron(path, docs):
    """Each document as two sequences, and an empty document first."""
    lengths = np.array([[len(ids) // 2, len(ids) - len(ids) // 2] for ids in docs], "<i4").ravel()
    offsets, firsts = (
        (2 * (np.cumsum(lengths) - lengths)).astype("<i8"),
        np.array([0, *range(0, len(lengths) + 1, 2)], "<i8"),
    )
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, len(lengths), len(firsts))
    path.with_suffix(".idx").write_bytes(header + lengths.tobytes() + offsets.tobytes() + firsts.tobytes())
    path.with_suffix(".bin").write_bytes(np.concatenate(docs).astype("<u2").tobytes())


def write_litdata(folder, shares, compressed=False):
    import zstandard

    chunks = []
    for index, docs in enumerate(shares):
        offsets = 4 * (len(docs) + 2) + 4 * np.cumsum([0, *map(len, docs)])
        content = np.concatenate([[len(docs)], offsets, *docs]).astype("<i4").tobytes()
        name = f"chunk-0-{index}{'.zstd' * compressed}.bin"
        (folder / name).write_bytes(zstandard.compress(content) if compressed else content)
        chunks.append(
            {"filename": name, "chunk_size": len(docs), "chunk_bytes": len(content), "dim": sum(map(len, docs))}
        )
    config = {"data_format": ["no_header_tensor:16"], "item_loader": "TokensLoader"}
    (folder / "index.json").write_text(json.dumps({"chunks": chunks, "config": config}))


def config(folder, **keys):
    usual = {"base_output_directory": str(folder / "runs"), "max_target_length": LENGTH, "vocab_size": 264}
    keys = keys if "load_lingua_state_path" in keys else usual | keys
    (folder / "empty.yml").write_text("{}")  # Quicker to parse than base.yml, and means the same.
    request = pyconfig.Request(str(folder / "empty.yml"), keys)
    return pyconfig.load(request, implied_by_data(pyconfig.load(request)))


def data(folder, **keys):
    return open_data(config(folder, **keys))


def host_parts(source, hosts=1, states=(), rows=ROWS):
    """For each step, what every host's source gives."""
    shards = [HostShard(rows, tuple(part.tolist())) for part in np.array_split(np.arange(rows), hosts)]
    return zip(*(source.batches(shard, states) for shard in shards), strict=True)


def joined(parts):
    """The global batch that the hosts' parts make up."""
    return Batch(*map(np.concatenate, zip(*(part.batch for part in parts), strict=True)))


def steps(source, **options):
    """Global batches, each with the hosts' states after it and the first host's metrics."""
    for parts in host_parts(source, **options):
        yield joined(parts), json.loads(json.dumps([part.state for part in parts])), parts[0].metrics


def take(source, count, **options):
    return list(itertools.islice(steps(source, **options), count))


def until_the_end(source, **options):
    batches = []
    for parts in itertools.islice(host_parts(source, **options), 5000):
        batch = joined(parts)
        ended = [part.ended for part in parts]
        assert source.ends_unevenly or len(set(ended)) == 1
        assert all(ended) != batch.segment_ids.any()
        if all(ended):
            return batches
        batches.append(batch)
    raise AssertionError("The data does not end.")


def pairs(batches):
    """How often each (input, target) is trained on."""
    return collections.Counter(
        pair
        for batch in batches
        for pair in zip(
            batch.inputs[batch.loss_weights > 0].tolist(), batch.targets[batch.loss_weights > 0].tolist(), strict=True
        )
    )


def pairs_of(docs, passes=1):
    return collections.Counter(pair for ids in docs * passes for pair in itertools.pairwise(ids))


def segments(batches):
    """The tokens of each segment, with its last target."""
    for batch in batches:
        for row, ids in enumerate(batch.segment_ids):
            for segment in range(1, ids.max() + 1):
                own = ids == segment
                assert batch.positions[row, own].tolist() == list(range(own.sum()))
                assert batch.inputs[row, own][1:].tolist() == batch.targets[row, own][:-1].tolist()
                yield [*batch.inputs[row, own].tolist(), int(batch.targets[row, own][-1])]
            assert ((ids > 0) == (batch.loss_weights[row] == 1)).all()


def texts(folder, **keys):
    """The documents that the byte tokenizer gets, in file order."""
    keys = {"tokenizer_type": "bytes", "num_epoch": 1, "enable_data_shuffling": False, "token_cache": False} | keys
    targets = [
        token
        for batch in until_the_end(data(folder, **keys).train)
        for token in batch.targets[batch.loss_weights > 0].tolist()
    ]
    return [bytes(ids).decode() for ends, ids in itertools.groupby(targets, lambda token: token == EOS) if not ends]
