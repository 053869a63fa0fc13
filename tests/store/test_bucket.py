"""gs:// paths, against an emulator on loopback."""

import numpy as np
import pytest

from tests import kit, mishaps
from tests.data import samples
from tests.interop import folders

pytestmark = pytest.mark.peer
PLACE = {"base_output_directory": "gs://looms/runs", "run_name": "run"}


@pytest.mark.parametrize("is_zonal", [False, pytest.param(True, marks=pytest.mark.exhaustive)], ids=["flat", "zonal"])
def test_data_checkpoints_and_metrics_live_in_a_bucket(run, unbroken, bucket, is_zonal):
    bucket.is_zonal = is_zonal
    files = bucket.files
    files.pipe_file("looms/data/corpus.jsonl", run.corpus.read_bytes())
    keys = run.keys(
        grain_train_files="gs://looms/data/*.jsonl", token_cache=True, max_num_checkpoints_to_keep=3, **PLACE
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
    bucket.maxloom("report", PLACE)
    assert names("") >= {"config.yml", "tokenizer", "tensorboard", "report.html"} and "lease.json" not in names("")
    assert not list(run.folder.glob("gs:*"))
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
    keys |= PLACE | {"grain_train_files": "gs://looms/data", "learning_rate_schedule_steps": 6}
    bucket.maxloom("train", keys | {"steps": 3})
    bucket.maxloom("train", keys)
    bucket.download("runs/run", tmp_path / "copy")
    assert kit.metric(tmp_path / "copy") == kit.metric(tmp_path / "run") and bucket.answers[503] > 3


def test_a_model_goes_into_a_bucket_and_two_hosts_read_it_in_parts(tmp_path, bucket):
    source = folders.write(tmp_path / "source")
    cache = {"jax_cache_dir": kit.JAX_CACHE}
    bucket.maxloom("export", cache | {"load_parameters_path": source, "export_path": "gs://looms/model"})
    keys = cache | {"load_parameters_path": "gs://looms/model", "export_path": tmp_path / "back"}
    for process in kit.start_hosts(2, "export", *kit.arguments(keys), env=bucket.variables):
        kit.finish(process)
    tokens = np.arange(8)[None]
    np.testing.assert_allclose(
        folders.load(tmp_path / "back").logits(tokens), folders.load(source).logits(tokens), atol=1e-5
    )
    assert (tmp_path / "back" / "tokenizer.json").exists()
