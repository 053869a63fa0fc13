"""Losses, bits per byte and samples, in training and by `eval`."""

import json
import math
import signal
from unittest import mock

import numpy as np
import pytest
from scipy.special import log_softmax

from MaxText import api, cli
from MaxText.evaluation.scoring import Scorer
from tests import kit, mishaps

BOS = 256
EOS = 257


def evaluate(source, devices=1, **keys):
    with kit.on_devices(devices):
        return api.evaluate(source, jax_cache_dir=kit.JAX_CACHE, **keys)


def logged(run, step):
    records = map(json.loads, (run.path / "metrics.jsonl").read_text().splitlines())
    [record] = [record for record in records if record["step"] == step and "learning/loss" not in record]
    return {name: value for name, value in record.items() if name.startswith("eval/")}


def nats_by_windows(model, text, context=16):
    """Each token's loss, from `logits`. Every window is as long as it can be, and scores what no earlier one has."""
    tokens = [BOS, *text.encode(), EOS]
    nats = []
    for start in range(1, len(tokens), context):
        stop = min(start + context, len(tokens))
        inputs = tokens[max(stop - 1 - context, 0) : stop - 1]
        logprobs = log_softmax(model.logits([inputs + [0] * (context - len(inputs))])[0, : len(inputs)], axis=-1)
        nats += [-logprobs[place - stop, tokens[place]] for place in range(start, stop)]
    return nats


@pytest.mark.parametrize("use_ema", [False, True])
def test_loss_and_bits_per_byte_follow_their_formulas(evaluated, texts, use_ema):
    model = kit.load(evaluated.path, use_ema=use_ema)
    metrics = logged(evaluated, 5)
    prefix = "eval/ema" if use_ema else "eval"
    for name, documents in texts[1].items():
        nats = [nats_by_windows(model, text) for text in documents]
        bits = sum(sum(own[:-1]) for own in nats) / math.log(2)  # EOS is no text.
        assert metrics[f"{prefix}/{name}/loss"] == pytest.approx(np.mean(sum(nats, [])), rel=1e-5)
        assert metrics[f"{prefix}/{name}/bits_per_byte"] == pytest.approx(
            bits / len("".join(documents).encode()), rel=1e-5
        )
    assert metrics["eval/ema/woven/loss"] != metrics["eval/woven/loss"]


def test_eval_repeats_what_training_logged_for_the_state_that_it_saved(evaluated, tmp_path, capsys):
    assert {1, 3, 5} <= set(evaluated.saved())
    keys = {"load_parameters_path": evaluated.checkpoint(3), "eval_output_file": tmp_path / "new" / "scores.json"}
    with kit.on_devices(1):
        assert cli.main(["eval", *kit.arguments(keys), "max_new_tokens=5", f"jax_cache_dir={kit.JAX_CACHE}"]) == 0
    wanted = {name: value for name, value in logged(evaluated, 3).items() if not name.startswith("eval/ema/")}
    assert json.loads(keys["eval_output_file"].read_text()) == pytest.approx(wanted, rel=1e-5)
    output = capsys.readouterr().out
    assert f"{wanted['eval/digits/bits_per_byte']:.4f}" in output

    samples = [json.loads(line) for line in (evaluated.path / "samples.jsonl").read_text().splitlines()]
    assert [sample["step"] for sample in samples] == [1, 1, 3, 3, 5, 5]
    assert f"'warp ' -> {samples[2]['completion']!r}" in output
    completions = kit.load(evaluated.path, max_new_tokens=5).generate(["warp ", "<b>"])
    assert [sample["completion"] for sample in samples[4:]] == completions


@pytest.mark.parametrize(
    ("devices", "keys"),
    [
        (1, {"per_device_batch_size": 3}),
        (8, {"ici_tensor_parallelism": 2, "ici_sequence_parallelism": 2}),
        pytest.param(4, {"ici_pipeline_parallelism": 2, "per_device_batch_size": 1}, marks=pytest.mark.slow),
    ],
)
def test_scores_depend_on_neither_batch_nor_mesh(evaluated, texts, devices, keys):
    wanted = {name: value for name, value in logged(evaluated, 5).items() if name.split("/")[1] in texts[1]}
    metrics = evaluate(evaluated.path, devices, eval_sets=texts[0], **keys)
    assert {name: metrics[name] for name in wanted} == pytest.approx(wanted, rel=1e-5) and len(wanted) == 6


@pytest.mark.slow
def test_evaluating_changes_no_loss_and_compiles_nothing_after_the_first_time(evaluated, tmp_path):
    plain = mishaps.Run(tmp_path / "plain", evaluated.corpus).train(ema_decay=0.5)
    assert plain.metric() == evaluated.metric()

    steps = []  # The last completed one, at each compilation.
    watched = mishaps.Run(tmp_path / "watched", evaluated.corpus)
    completed = [-1]

    def on_event(event, *_, **__):
        if event.endswith("jaxpr_to_mlir_module_duration"):
            steps.append(completed[-1])

    kit.jax.monitoring.register_event_duration_secs_listener(on_event)
    try:
        keys = evaluated.own_keys | {"eval_interval": 1, "enable_checkpointing": False}
        watched.through_api(callbacks=[lambda event: completed.append(event.step)], **keys)
    finally:
        kit.jax.monitoring.unregister_event_duration_listener(on_event)
    assert set(steps) == {-1} and len(watched.metric("eval/woven/loss")) == 6


@pytest.mark.slow
def test_a_signal_in_an_evaluation_leaves_it_to_the_next_attempt(evaluated, tmp_path):
    run = mishaps.Run(tmp_path, evaluated.corpus)
    with mishaps.after_step(3, lambda: signal.raise_signal(signal.SIGTERM)):
        run.train(143, **evaluated.own_keys)
    assert [step for step, _ in run.metric("eval/woven/loss")] == [1]
    run.train(**evaluated.own_keys)
    assert [logged(run, step) for step in (1, 3, 5)] == [logged(evaluated, step) for step in (1, 3, 5)]
    assert (run.path / "samples.jsonl").read_text() == (evaluated.path / "samples.jsonl").read_text()


@pytest.mark.parametrize("cap", [{"max_eval_tokens": 256}, {"eval_steps": 2}])
@pytest.mark.parametrize("token_cache", [True, False])
def test_a_capped_evaluation_draws_evenly_from_all_files(evaluated, tmp_path, cap, token_cache):
    for name, text in {"first": "warp weft loom", "second": "QZXJ QZXJ QZXJ"}.items():
        (tmp_path / f"{name}.jsonl").write_text((json.dumps({"text": text}) + "\n") * 200)
    sets = [
        {"name": name, "files": f"{tmp_path}/{pattern}.jsonl"}
        for name, pattern in [("one", "first"), ("two", "second"), ("both", "*")]
    ]
    keys = {"per_device_batch_size": 8, "token_cache": token_cache, "base_output_directory": tmp_path / "runs"}
    metrics = evaluate(evaluated.path, eval_sets=sets, grain_eval_files=f"{tmp_path}/*.jsonl", **cap, **keys)
    low, high = metrics["eval/one/loss"], metrics["eval/two/loss"]
    assert high - low > 1 and metrics["eval/both/total_weights"] == 256
    for name in ("eval/both/loss", "eval/avg_loss"):
        assert (metrics[name] - low) / (high - low) == pytest.approx(0.5, abs=0.12)


@pytest.mark.slow
def test_each_source_of_a_mixture_gets_the_loss_of_its_holdout(tmp_path):
    for name in ("first", "second"):
        kit.write_corpus(tmp_path / f"{name}.jsonl", 60, seed=len(name))
    mixture = [{"name": name, "files": f"{tmp_path}/{name}.jsonl", "weight": 1} for name in ("first", "second")]
    run = mishaps.Run(tmp_path, "").train(data_mixture=mixture, eval_holdout_fraction=0.2, eval_interval=6)
    metrics = logged(run, 5)
    assert metrics["eval/first/total_weights"] + metrics["eval/second/total_weights"] == metrics["eval/total_weights"]
    assert evaluate(run.path, base_output_directory=tmp_path) == pytest.approx(metrics, rel=1e-5)


def test_sets_alone_stand_for_the_evaluation_loss(evaluated, texts, tmp_path):
    run = mishaps.Run(tmp_path, evaluated.corpus).train(eval_sets=texts[0][:1], eval_interval=2, target_eval_loss=99)
    np.testing.assert_allclose(run.metric("eval/avg_loss"), run.metric("eval/woven/loss"))
    assert len(run.metric()) == 2


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"eval_sets": [{"name": "x", "files": "absent.jsonl"}]}, "absent.jsonl"),
        ({"eval_sets": [{"name": "x"}]}, "files: Field required"),
        ({"eval_sets": [{"name": "ema", "files": "x"}]}, "would be taken for other metrics"),
        ({"eval_sets": [{"name": "x", "files": "a"}, {"name": "x", "files": "b"}]}, "Give each set its own"),
        ({"eval_prompts": ["a prompt that is longer than the context"]}, "leaves too few new ones"),
        ({"eval_prompts": ["warp"], "eval_interval": -1}, "eval_prompts has no effect without eval_interval"),
        ({"eval_tasks_limit": 3}, "eval_tasks"),
        ({"eval_output_file": "scores.json"}, "is for `maxloom eval`"),
    ],
)
def test_a_bad_set_is_refused_before_training(evaluated, tmp_path, capsys, keys, message):
    run = mishaps.Run(tmp_path, evaluated.corpus).train(2, **{"eval_interval": 2} | keys)
    output, errors = capsys.readouterr()
    assert message in errors and "completed step" not in output and not run.saved()


def test_eval_refuses_before_it_loads_weights(evaluated, texts, tmp_path):
    plain = evaluated.copy(tmp_path)
    config = plain.path / "config.yml"
    with mock.patch.object(Scorer, "__call__", side_effect=AssertionError):
        with pytest.raises(api.Refusal, match="exists and holds something else"):
            evaluate(plain.path, eval_output_file=texts[0][0]["files"])
        with pytest.raises(api.Refusal, match="cannot be written"):
            evaluate(plain.path, eval_output_file=config / "scores.json")
        with pytest.raises(api.Refusal, match="nothing to evaluate"):
            evaluate(plain.path, eval_sets=[], eval_prompts=[], grain_eval_files="")


@pytest.mark.exhaustive
def test_two_hosts_evaluate_as_one_does(evaluated, tmp_path):
    run = mishaps.Run(tmp_path, evaluated.corpus)
    for process in kit.start_hosts(2, "train", *kit.arguments(run.keys(per_device_batch_size=4, **evaluated.own_keys))):
        kit.finish(process)
    assert logged(run, 5) == pytest.approx(logged(evaluated, 5), rel=1e-4)
    assert (run.path / "samples.jsonl").read_text() == (evaluated.path / "samples.jsonl").read_text()

    keys = {"load_parameters_path": run.path, "use_ema": True, "eval_output_file": tmp_path / "scores.json"}
    for process in kit.start_hosts(2, "eval", *kit.arguments(keys), f"jax_cache_dir={kit.JAX_CACHE}"):
        kit.finish(process)
    scores = json.loads(keys["eval_output_file"].read_text())
    assert scores["eval/digits/loss"] == pytest.approx(logged(run, 5)["eval/ema/digits/loss"], rel=1e-5)


@pytest.mark.slow
def test_loaded_weights_are_evaluated_before_the_first_step(evaluated, tmp_path):
    keys = {"eval_interval": 2, "eval_sets": evaluated.own_keys["eval_sets"], "steps": 2}
    run = mishaps.Run(tmp_path, evaluated.corpus).train(load_parameters_path=evaluated.path, **keys)
    (before, loss), (after, _) = run.metric("eval/woven/loss")
    assert (before, after) == (-1, 1) and loss == pytest.approx(evaluated.metric("eval/woven/loss")[-1][1], rel=1e-6)
