"""Corpora in which no pair of neighbouring tokens occurs twice, in every format, and ways to read them back."""

import collections
import csv
import gzip
import itertools
import json
import struct
from unittest import mock

import jax.numpy as jnp
import numpy as np
import pytest
from etils import epath

from MaxText import pyconfig
from MaxText.data.batch import Batch, HostShard
from MaxText.data.build.loaders import open_data
from MaxText.parallel import hosts as host_group
from MaxText.run.config import implied_by_data
from MaxText.store.checkpoints import CheckpointFolder, Contents
from tests.data import writers

LENGTH = 8
ROWS = 4
BOS = 256
EOS = 257
SEPARATOR = 260
TEXT_FORMATS = ["text", "jsonl", "jsonl.gz", "jsonl.zst", "csv", "parquet", "tfrecord", "arrayrecord", "tfds"]
TEXT_FORMATS += ["json", "arrow", "feather", "mds", "mds.zstd", "tar", "tar.gz"]
FLAT_FORMATS = ["nanogpt", "llmc", "npy", "dolma", "datatrove"]
ID_FORMATS = [
    "ids.jsonl",
    "ids.csv",
    "ids.parquet",
    "ids.tfrecord",
    "packed.jsonl",
    "megatron",
    "litdata",
    "litdata.zstd",
    "ids.mds",
    *FLAT_FORMATS,
]
READERS = [*TEXT_FORMATS, *ID_FORMATS, pytest.param("hf", marks=pytest.mark.peer)]
CACHED = {"token_cache": True}
STREAMED = {"token_cache": False, "data_streams": 4, "shuffle_buffer_size": 12}
MODES = pytest.mark.parametrize("mode", [CACHED, STREAMED], ids=["cached", "streamed"])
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
    if kind in ("nanogpt", "llmc", "npy"):
        docs = [[SEPARATOR, *ids] if kind == "llmc" else [*ids, SEPARATOR] for ids in docs]
        keys["token_file_separator"] = SEPARATOR
    shares = [docs[index::files] for index in range(files)]
    if kind.startswith("litdata"):
        write_litdata(folder, shares, kind.endswith("zstd"))
        return keys, docs
    if kind in FLAT_FORMATS:
        for index, share in enumerate(shares):
            _write_flat(folder / f"part{index}", kind, share)
        return keys, docs
    if kind == "ids.mds":
        writers.mds(folder, [list(map(writers.mds_array, share)) for share in shares], "ndarray:int32")
        return keys, docs
    if kind.startswith("mds"):
        writers.mds(folder, [list(map(bytes, share)) for share in shares], compression=kind[4:] or None)
        shares = []
    for index, share in enumerate(shares):
        name = f"web-train.tfrecord-{index:05d}-of-{files:05d}" if kind == "tfds" else f"part{index}.{kind}"
        cells = list(map(as_text, share)) if is_text else share
        write_file(folder / name.replace(".hf", ".jsonl"), kind.removeprefix("ids."), cells)
    return keys, [[BOS, *ids, EOS] for ids in docs] if is_text else docs


def _write_flat(stem, kind, docs):
    if kind == "nanogpt":
        stem.with_suffix(".bin").write_bytes(writers.flat(docs))
    elif kind == "llmc":
        writers.llmc(stem.with_suffix(".bin"), sum(docs, []))
    elif kind == "npy":
        np.save(stem, np.concatenate(docs))
    elif kind == "dolma":
        writers.dolma(stem.with_suffix(".npy"), docs)
    else:
        writers.datatrove(stem.with_suffix(".ds"), docs)


def write_file(path, kind, cells):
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
    elif kind == "json":
        path.write_text(json.dumps([{"text": cell} for cell in cells]))
    elif kind in ("arrow", "feather"):
        writers.arrow(path, {"text": cells}, footer=kind == "feather")
    elif kind.startswith("tar"):
        writers.tar(path, [(f"{number}.txt", cell.encode()) for number, cell in enumerate(cells)])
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
    offsets = (2 * (np.cumsum(lengths) - lengths)).astype("<i8")
    firsts = np.array([0, *range(0, len(lengths) + 1, 2)], "<i8")
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, len(lengths), len(firsts))
    path.with_suffix(".idx").write_bytes(header + lengths.tobytes() + offsets.tobytes() + firsts.tobytes())
    path.with_suffix(".bin").write_bytes(np.concatenate(docs).astype("<u2").tobytes())


def write_litdata(folder, shares, compressed=False):
    import zstandard

    chunks = []
    for index, docs in enumerate(shares):
        offsets = 4 * (len(docs) + 2) + 4 * np.cumsum([0, *map(len, docs)])
        content = np.concatenate([[len(docs)], offsets, *docs]).astype("<i4").tobytes()
        name = f"chunk-0-{index}{'.zstd' if compressed else ''}.bin"
        (folder / name).write_bytes(zstandard.compress(content) if compressed else content)
        chunks.append(
            {"filename": name, "chunk_size": len(docs), "chunk_bytes": len(content), "dim": sum(map(len, docs))}
        )
    config = {"data_format": ["no_header_tensor:16"], "item_loader": "TokensLoader"}
    (folder / "index.json").write_text(json.dumps({"chunks": chunks, "config": config}))


def config(folder, **keys):
    usual = {"base_output_directory": str(folder / "runs"), "max_target_length": LENGTH, "vocab_size": 264}
    keys = keys if "load_lingua_state_path" in keys else usual | keys
    request = pyconfig.Request(overrides=keys)
    return pyconfig.load(request, implied_by_data(pyconfig.load(request)))


def data(folder, dataset=None, **keys):
    return open_data(config(folder, **keys), dataset)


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


def pairs_of(docs, epochs=1):
    return collections.Counter(pair for ids in docs * epochs for pair in itertools.pairwise(ids))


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


def mixture(folder, weights=(3, 1), kinds=("ids.jsonl", "megatron")):
    """Short documents with ids below 100, and long ones with ids from 100 on."""
    corpora = documents([3] * 20), documents([9] * 10, first=100)
    entries = [
        {"name": name, "files": write(folder / name, kind, 2, docs)[0]["grain_train_files"], "weight": weight}
        for name, kind, docs, weight in zip(("short", "long"), kinds, corpora, weights, strict=True)
    ]
    return {"data_mixture": entries, "tokenize_train_data": False}, corpora


def through_a_checkpoint(folder, states):
    """Saved as by the hosts that `states` come from."""
    store = CheckpointFolder(epath.Path(folder / "checkpoints"), config(folder).checkpoint)
    gather = host_group.gather
    step = len(store.steps())
    with mock.patch.object(
        host_group, "gather", lambda value, *rest: states if value is states[0] else gather(value, *rest)
    ):
        store.write(store.folder / str(step), Contents({"step": jnp.int32(step)}, states[0], {}), lambda: None)
    return store.open(step).data_states


def check_resumes(folder, keys, seed, count=14):
    """Resumes after every step, on other numbers of hosts and workers."""
    rng = np.random.default_rng(seed)
    straight = take(data(folder, **keys).train, count, hosts=int(rng.choice([1, 2, 4])))
    sources = [data(folder, **keys | {"grain_worker_count": workers}).train for workers in (0, 3)]
    checkpointed = rng.integers(count - 4)
    for step, (_, states, _) in enumerate(straight[:-4]):
        states = through_a_checkpoint(folder, states) if step == checkpointed else states
        for later in (step + 1, step + 3):  # The second resume starts from a state that a resumed run made.
            resumed = take(sources[rng.integers(2)], 2, states=states, hosts=int(rng.choice([1, 2, 4])))
            np.testing.assert_array_equal(
                [got[0] for got in resumed], [wanted[0] for wanted in straight[later : later + 2]]
            )
            states = resumed[-1][1]
    assert len(json.dumps(straight[-1][1])) < 2500


def evaluated(folder, **keys):
    """How often each (input, target) is evaluated."""
    return pairs(until_the_end(data(folder, eval_interval=1, **keys).evaluation))
