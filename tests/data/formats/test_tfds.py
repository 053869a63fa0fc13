"""Data sets that TFDS prepared."""

import json
import shutil
import subprocess
import sys

import pytest

from MaxText.errors import Refusal
from tests import kit
from tests.data import samples
from tests.data.samples import CACHED, STREAMED, evaluated

NOTES = [f"note {number}" for number in range(20)]
HELD_OUT = ["held"] * 3


@pytest.fixture(scope="module", params=["array_record", "parquet"])
def prepared(request, tmp_path_factory):
    """The keys of a data set that TFDS itself wrote, in several shards, and its own reader of it."""
    import tensorflow_datasets as tfds

    class Notes(tfds.core.GeneratorBasedBuilder, skip_registration=True):
        VERSION = tfds.core.Version("1.0.0")
        code_path = None  # TFDS would look beside the code for checksums of downloads.

        def _info(self):
            features = tfds.features.FeaturesDict({"text": tfds.features.Text()})
            return tfds.core.DatasetInfo(builder=self, features=features)

        def _split_generators(self, _):
            return {"train": self._generate_examples(NOTES), "validation": self._generate_examples(HELD_OUT)}

        def _generate_examples(self, texts):
            return ((number, {"text": text}) for number, text in enumerate(texts))

    root = tmp_path_factory.mktemp("tfds")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tensorflow_datasets.core.utils.gcs_utils._is_gcs_disabled", True)
        builder = Notes(data_dir=root, file_format=request.param)
        settings = tfds.download.DownloadConfig(try_download_gcs=False, num_shards=3)
        builder.download_and_prepare(download_config=settings)
    return {"dataset_path": str(root), "dataset_name": "notes", "tokenizer_type": "bytes"}, builder


@pytest.mark.parametrize("split", ["train", "train[:35%]", "train[3:-4]", "train[50%:]+validation"])
def test_a_split_or_slice_has_the_records_that_tfds_gives(tmp_path, prepared, split):
    keys, builder = prepared
    whole = [record["text"].decode() for record in builder.as_data_source("train")]
    assert sorted(whole) == sorted(NOTES)
    expected = {"train": whole, "train[:35%]": whole[:7], "train[3:-4]": whole[3:-4]}.get(split, whole[10:] + HELD_OUT)
    assert samples.texts(tmp_path, train_split=split, **keys) == expected
    pairs = samples.pairs_of([[samples.BOS, *text.encode(), samples.EOS] for text in expected])
    assert evaluated(tmp_path, eval_split=split, **keys) == pairs
    shuffled = samples.data(tmp_path, train_split=split, num_epoch=1, **keys, **STREAMED).train
    assert samples.pairs(samples.until_the_end(shuffled, hosts=2)) == pairs


def test_a_slice_resumes_and_has_its_own_identity_and_cache(tmp_path, prepared):
    keys, _ = prepared
    samples.check_resumes(tmp_path, keys | STREAMED | {"train_split": "train[3:-4]"}, seed=0, count=6)
    opened = [samples.data(tmp_path, train_split=split, **keys, **CACHED) for split in ("train[1:]", "train[2:]")]
    assert opened[0].identity["dataset_path"] != opened[1].identity["dataset_path"]
    assert len(list(tmp_path.glob("runs/token_cache/v1-*"))) == 2


@pytest.mark.parametrize(
    ("split", "message"),
    [
        ("test", "has no split test. Its splits: train, validation.*\nSet train_split"),
        ("train[:99]", "incompatible with 20 examples"),
        ("train[5:5]", "selects no record"),
    ],
)
def test_a_split_that_is_not_there_is_refused(tmp_path, prepared, split, message):
    with pytest.raises(Refusal, match=message):
        samples.data(tmp_path, train_split=split, **prepared[0])


def test_a_missing_shard_is_refused(tmp_path, prepared):
    keys, _ = prepared
    root = shutil.copytree(keys["dataset_path"], tmp_path / "copy")
    min(root.glob("notes/1.0.0/notes-train.*")).unlink()
    with pytest.raises(Refusal, match="has 2 of the 3 shards of train"):
        samples.data(tmp_path, **keys | {"dataset_path": str(root)})


@pytest.mark.parametrize("name", ["tfds-tfrecord", "tfds-parquet"])
def test_folders_that_tfds_wrote_elsewhere(tmp_path, reference_data, name):
    folder = reference_data / "data" / "formats" / name
    keys = {"dataset_path": str(folder / "data"), "dataset_name": "my_notes/en"}
    whole = samples.texts(tmp_path, **keys)
    assert sorted(whole) == sorted(json.loads((folder / "answer.json").read_text())["texts"])
    assert samples.texts(tmp_path, train_split="train[25%:75%]", **keys) == whole[3:9]


_WITHOUT_NETWORK = """
import sys

def watch(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo", "socket.gethostbyname"):
        print(event)
        raise OSError("no network")

sys.addaudithook(watch)
from MaxText.data.formats import tfds

files = tfds.find(sys.argv[1], "web/en", "train[:3]", "dataset_name", "train_split")
print(files[0].records, "tensorflow_datasets" in sys.modules, "tensorflow" in sys.modules)
"""


def test_tfds_asks_no_server_and_loads_no_tensorflow():
    command = [sys.executable, "-c", _WITHOUT_NETWORK, kit.ROOT / "tests/data/golden/inputs/tfds_tfrecord"]
    done = subprocess.run(command, cwd=kit.ROOT, text=True, capture_output=True)
    assert done.stdout == "range(0, 3) True False\n", done.stderr


def test_shards_without_metadata_are_found_by_their_names(tmp_path):
    keys, documents = samples.write(tmp_path / "data", "tfds", 3)
    assert evaluated(tmp_path, eval_split="train", **keys) == samples.pairs_of(documents)
    (folder := tmp_path / "data" / "web" / "en" / "1.0.0").with_name("0.9.0").mkdir()
    (folder.with_name("0.9.0") / "web-train.tfrecord-00000-of-00001").write_text("an older version")
    assert evaluated(tmp_path, eval_split="train", eval_dataset_name="web/en", **keys) == samples.pairs_of(documents)
    with pytest.raises(Refusal, match="has no split validation. Its splits: train"):
        evaluated(tmp_path, **keys)
    max(folder.iterdir()).unlink()
    with pytest.raises(Refusal, match="has 2 of the 3 shards of train"):
        samples.data(tmp_path, **keys)


@pytest.mark.parametrize("file_format", ["array_record", "tfrecord"])
def test_features_that_tfds_serialized(tmp_path, file_format):
    import tensorflow_datasets as tfds
    from array_record.python.array_record_module import ArrayRecordWriter
    from tensorboardX.record_writer import RecordWriter

    features = tfds.features.FeaturesDict({"text": tfds.features.Text(), "url": tfds.features.Text()})
    (folder := tmp_path / "c4" / "en" / "3.0.1").mkdir(parents=True)
    path = str(folder / f"c4-train.{file_format}-00000-of-00001")
    texts = ["naïve", "two\nlines"]
    writer = RecordWriter(path) if file_format == "tfrecord" else ArrayRecordWriter(path, "group_size:1")
    for text in texts:
        writer.write(features.serialize_example({"text": text, "url": "none"}))
    writer.close()
    assert samples.texts(tmp_path, dataset_type="tfds", dataset_path=str(tmp_path)) == texts
