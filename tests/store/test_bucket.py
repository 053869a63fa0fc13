"""gs:// and s3:// paths, against servers on loopback."""

import signal

import numpy as np
import pytest

from tests import buckets, kit, mishaps
from tests.data import samples
from tests.interop import folders

pytestmark = pytest.mark.peer


def place(bucket):
    return {"base_output_directory": f"{bucket.url}/runs", "run_name": "run"}


@pytest.mark.parametrize(
    "bucket, is_zonal",
    [("gs", False), ("s3", False), pytest.param("gs", True, marks=pytest.mark.exhaustive)],
    ids=["flat", "s3", "zonal"],
    indirect=["bucket"],
)
def test_data_checkpoints_and_metrics_live_in_a_bucket(run, unbroken, bucket, is_zonal):
    bucket.is_zonal = is_zonal
    files = bucket.files
    files.pipe_file("looms/data/corpus.jsonl", run.corpus.read_bytes())
    keys = run.keys(
        grain_train_files=f"{bucket.url}/data/*.jsonl", token_cache=True, max_num_checkpoints_to_keep=3, **place(bucket)
    )
    keys |= {"gcs_metrics": True, "save_config_to_gcs": True, "enable_tensorboard": True}

    def names(folder):
        return {
            name.removeprefix(f"looms/runs/run/{folder}").split("/")[0]
            for name in files.find(f"looms/runs/run/{folder}")
        }

    bucket.maxloom("train", keys)
    assert names("checkpoints/") == {"2", "4", "5"}
    sizes = files.du("looms/runs/run/checkpoints/4", total=False)
    largest = max(sizes, key=sizes.get)
    files.pipe_file(largest, files.cat_file(largest)[::-1])
    files.rm_file("looms/runs/run/checkpoints/5/checksums.json")
    files.pipe_file("looms/runs/run/checkpoints/6/items/array", b"a save that was killed")
    files.pipe_file("looms/runs/run/checkpoints/7/", b"")  # An empty folder, as a hierarchical bucket keeps them.

    output = bucket.maxloom("train", keys)
    for text in ("half-written", "does not match its checksum", "resuming at step 3"):
        assert text in output, output
    assert names("checkpoints/set_aside/") == {"4-1", "5-1"} and "checkpoints/7" not in output
    assert names("checkpoints/") - {"7"} == {"2", "4", "5", "set_aside"}
    assert bool(bucket.answers[400]) == is_zonal
    bucket.maxloom("report", place(bucket))
    assert names("") >= {"config.yml", "tokenizer", "tensorboard", "report.html"} and "lease.json" not in names("")
    assert not list(run.folder.glob("??:*"))
    bucket.download("runs/run", run.path)
    assert run.metric() == unbroken.metric() and len(run.events("start")) == 2
    pieces = "".join(piece.read_text() for piece in sorted((run.path / "metrics").iterdir()))
    assert pieces == (run.path / "metrics.jsonl").read_text()
    kit.assert_close(mishaps.arrays(run.checkpoint(5)), mishaps.arrays(unbroken.checkpoint(5)), 0)


@pytest.mark.exhaustive
def test_a_bucket_that_fails_now_and_then_changes_no_loss(tmp_path, bucket):
    documents = np.random.default_rng(0).integers(264, size=(3000, 9)).tolist()
    samples.write(tmp_path / "data", "megatron", 2, documents)
    for path in (tmp_path / "data").iterdir():
        bucket.files.pipe_file(f"looms/data/{path.name}", path.read_bytes())
    keys = kit.run_keys(tmp_path, grain_train_files=tmp_path / "data", checkpoint_period=4)
    kit.finish(kit.start("train", *kit.arguments(keys)))

    bucket.failing_share = 0.02
    keys |= place(bucket) | {"grain_train_files": f"{bucket.url}/data", "learning_rate_schedule_steps": 6}
    bucket.maxloom("train", keys | {"steps": 3})
    bucket.maxloom("train", keys)
    bucket.download("runs/run", tmp_path / "copy")
    assert kit.metric(tmp_path / "copy") == kit.metric(tmp_path / "run") and bucket.answers[503] > 3


@pytest.mark.exhaustive
def test_kills_during_saves_and_an_outage_lose_nothing(run, unbroken, bucket):
    keys = run.keys(**place(bucket), plugins=bucket.folder / "quick_lease.py")
    keys["plugins"].write_text("from MaxText.store import lock\ndef register(plugin): lock._BEAT_SECONDS = 0.5\n")

    def train_until(name):
        """The process is killed as it is about to write that file."""
        process = bucket.start("train", keys)

        def kill(method, path):
            is_due = method in ("PUT", "POST") and name in path.replace("%2F", "/")
            if is_due:
                process.kill()
            return is_due

        bucket.on_request = kill
        return kit.finish(process, -signal.SIGKILL)

    train_until("checkpoints/4/items/ocdbt.process_0/")
    assert "resuming at step 3" in train_until("checkpoints/5/items/manifest.ocdbt")
    bucket.on_request = lambda method, path: method == "PUT" and "checkpoints/5/checksums.json" in path
    if bucket.url.startswith("s3"):  # gcsfs names the file in the request's body, and tries for minutes.
        output = bucket.maxloom("train", keys, exit_code=1, AWS_MAX_ATTEMPTS="1")
        assert "resuming at step 5" in output and "Traceback" not in output, output
    bucket.on_request = lambda method, path: False
    assert "resuming at step 5" in bucket.maxloom("train", keys)
    bucket.download("runs/run", run.path)
    assert run.metric() == unbroken.metric()
    kit.assert_close(mishaps.arrays(run.checkpoint(5)), mishaps.arrays(unbroken.checkpoint(5)), 0)


@pytest.mark.exhaustive
def test_the_commands_read_and_write_their_files_in_a_bucket(run, bucket):
    bucket.files.pipe_file("looms/corpus.jsonl", run.corpus.read_bytes())
    bucket.files.pipe_file("looms/prompts.txt", b"warp\nweft\n")
    data = {"grain_train_files": f"{bucket.url}/corpus.jsonl", "tokenizer_path": f"{bucket.url}/words/tokenizer.model"}
    bucket.maxloom("train_tokenizer", data | {"vocab_size": 290})
    keys = kit.run_keys(f"{bucket.url}/runs", **data, vocab_size=290, steps=2)
    bucket.maxloom("inspect_data", keys | {"batches_file": f"{bucket.url}/batches.jsonl"})
    assert len(bucket.files.cat_file("looms/batches.jsonl").splitlines()) == 2 * kit.ROWS
    bucket.maxloom("train", keys)
    prompts = {"load_parameters_path": f"{bucket.url}/runs/run", "prompts_file": f"{bucket.url}/prompts.txt"}
    output = bucket.maxloom("decode", prompts | {"max_target_length": 12, "max_prefill_predict_length": 8})
    assert "warp" in output and "weft" in output
    bucket.download("runs/run", run.path)
    assert not [path for path in run.path.rglob("*") if path.is_file() and buckets.SECRET.encode() in path.read_bytes()]
    assert (run.path / "tokenizer" / "tokenizer.model").read_bytes() == bucket.files.cat("looms/words/tokenizer.model")


def test_a_model_goes_into_a_bucket_and_two_hosts_read_it_in_parts(tmp_path, bucket):
    source = folders.write(tmp_path / "source")
    cache = {"jax_cache_dir": kit.JAX_CACHE}
    bucket.maxloom("export", cache | {"load_parameters_path": source, "export_path": f"{bucket.url}/model"})
    keys = cache | {"load_parameters_path": f"{bucket.url}/model", "export_path": tmp_path / "back"}
    for process in kit.start_hosts(2, "export", *kit.arguments(keys), env=bucket.variables):
        kit.finish(process)
    tokens = np.arange(8)[None]
    np.testing.assert_allclose(
        folders.load(tmp_path / "back").logits(tokens), folders.load(source).logits(tokens), atol=1e-5
    )
    assert (tmp_path / "back" / "tokenizer.json").exists()
