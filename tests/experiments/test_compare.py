"""The interval against SciPy and simulations, and the command on real runs."""

import json
import shutil

import numpy as np
import pytest
from scipy import stats

from MaxText import api, cli
from MaxText.errors import Refusal
from MaxText.experiments.significance import Paired, document_margin, seed_margin
from tests import kit


def test_the_seeds_margin_is_that_of_a_t_test():
    first, second = np.random.default_rng(0).normal(3, 0.01, (2, 4))
    low, high = stats.ttest_ind(second, first).confidence_interval()
    assert seed_margin(first, second, assumed=1) == pytest.approx((high - low) / 2)


def test_the_documents_margin_is_that_of_a_paired_t_test():
    rng = np.random.default_rng(0)
    first = rng.normal(3, 1, 50)
    second = first + rng.normal(0.1, 0.05, 50)
    low, high = stats.ttest_rel(second, first).confidence_interval()
    assert document_margin([Paired(7 * first[None], 7 * second[None], np.full(50, 7))]) == pytest.approx(
        (high - low) / 2
    )


@pytest.mark.parametrize("counts", [(1, 1), (1, 3), (2, 2), (2, 5)])
def test_seeds_alone_seldom_give_a_winner(counts):
    rng = np.random.default_rng(1)
    sides = [[rng.normal(3, 0.03, count) for count in counts] for _ in range(400)]
    assumed = 0.01 if counts == (1, 1) else 0
    winners = sum(abs(first.mean() - second.mean()) > seed_margin(first, second, assumed) for first, second in sides)
    assert 5 <= winners <= 30


@pytest.mark.slow
def test_folders_of_seeds_are_compared_by_their_logged_losses(keys, tmp_path, capsys):
    rows = api.sweep(**keys | {"steps": 30}, sweep={"learning_rate": [0.0025, 0.01]}, sweep_seeds=3)
    place = {"base_output_directory": keys["base_output_directory"], "jax_cache_dir": kit.JAX_CACHE}
    names = "compare_runs=[S/learning_rate=0.0025,S/learning_rate=0.01]"
    assert cli.main(["compare", names, *kit.arguments(place), f"compare_output_file={tmp_path}/out.json"]) == 0
    result = json.loads((tmp_path / "out.json").read_text())
    losses = np.reshape([row["loss"] for row in rows], (2, 3)).mean(axis=1)
    assert result["difference"] == pytest.approx(losses[1] - losses[0])
    assert result["verdict"] == "B" and result["interval"][0] < result["difference"] < result["interval"][1] < 0
    assert result["keys"] == {"learning_rate": {"A": 0.0025, "B": 0.01}} and min(result["margins"].values()) > 0

    folder = tmp_path / "runs" / "S" / "learning_rate=0.01"
    assert api.compare(compare_runs=[folder / "seed=0", folder / "seed=1"], **place)["verdict"] == "unclear"
    assert "the seeds' noise is not measured" in capsys.readouterr().out
    with pytest.raises(Refusal, match="differ in learning_rate"):
        api.compare(compare_runs=["S", folder], **place)
    shutil.copytree(folder / "seed=0", folder / "copy")
    with pytest.raises(Refusal, match="the same seeds"):
        api.compare(compare_runs=[folder, folder / "seed=1"], **place)


@pytest.mark.exhaustive
def test_tokenizers_are_compared_by_bytes_and_other_data_is_refused(keys, tmp_path):
    news = tmp_path / "news.jsonl"
    kit.write_corpus(news, seed=1)
    keys |= {"eval_holdout_fraction": 0, "eval_sets": [{"name": "news", "files": str(news)}], "vocab_size": 290}
    place = {"base_output_directory": keys["base_output_directory"], "jax_cache_dir": kit.JAX_CACHE}
    runs = [api.train(**keys | {"run_name": kind, "tokenizer_type": kind}).folder for kind in ("bytes", "auto")]
    result = api.compare(compare_runs=runs, **place)
    logged = [kit.metric(run, "eval/news/bits_per_byte")[-1][1] for run in runs]
    assert result["unit"] == "bits per byte" and result["difference"] == pytest.approx(logged[1] - logged[0], rel=1e-4)
    limited = api.compare(compare_runs=runs, max_eval_tokens=300, **place)
    assert limited["difference"] != result["difference"] and limited["difference"] == pytest.approx(
        result["difference"], rel=0.3
    )

    api.train(**keys | {"run_name": "unsaved", "enable_checkpointing": False})
    assert api.compare(compare_runs=["bytes", "unsaved"], **place)["difference"] == 0

    kit.write_corpus(news, seed=2)
    api.train(**keys | {"run_name": "later"})
    with pytest.raises(Refusal, match="scored on other data"):
        api.compare(compare_runs=["bytes", "later"], **place)
    assert api.compare(compare_runs=["bytes", "later"], eval_sets=keys["eval_sets"], **place)["difference"] == 0

    for seed in (0, 1):
        api.train(
            **keys | {"run_name": f"held{seed}", "eval_sets": [], "eval_holdout_fraction": 0.2}, data_shuffle_seed=seed
        )
    with pytest.raises(Refusal, match="held-out documents of eval differ"):
        api.compare(compare_runs=["held0", "held1"], **place)


@pytest.mark.parametrize(("runs", "message"), [(["a"], "two names"), (["a", "b"], "has a, but there is no such run")])
def test_names_that_are_no_two_runs_are_refused(tmp_path, runs, message):
    with pytest.raises(Refusal, match=message):
        api.compare(compare_runs=runs, base_output_directory=tmp_path)
