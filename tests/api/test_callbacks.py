"""`api.train(callbacks=)`."""

import contextlib
from unittest import mock

import jax
import pytest

from MaxText.training.loop import Loop
from tests import kit, mishaps


def test_an_event_has_its_own_steps_metrics_and_weights_while_the_next_step_runs(run, unbroken):
    events = []
    dispatched = []
    dispatch = Loop._dispatch

    def noting(loop, step, loaded):
        dispatched.append(step)
        return dispatch(loop, step, loaded)

    with mock.patch.object(Loop, "_dispatch", noting):
        run.through_api(callbacks=[lambda event: events.append((event, dispatched[-1]))], checkpoint_period=100)
    assert [(event.step, event.metrics["learning/loss"]) for event, _ in events] == unbroken.metric()
    # Step 0 is saved, and step 5 is the last. The others were reported with their successor already on the device.
    assert [newest for _, newest in events] == [0, 2, 3, 4, 5, 5]
    for step in (0, 2, 4, 5):
        saved = mishaps.arrays(unbroken.checkpoint(step))
        params = {name: value for name, value in saved.items() if name.startswith("params/")}
        kit.assert_close({"params": {"params": jax.device_get(events[step][0].params)}}, params, 0)


def test_stop_evaluates_saves_and_returns_and_the_run_resumes(run, unbroken):
    keys = {"grain_eval_files": str(run.corpus), "eval_interval": 100, "eval_steps": 1, "checkpoint_period": 100}
    result = run.through_api(callbacks=[lambda event: event.step == 1 and event.stop()], **keys)
    assert (result.steps, run.saved(), run.metric("eval/avg_loss")) == (3, [0, 2], [(2, result.eval_loss)])
    events = []
    result = run.through_api(callbacks=[events.append], **keys)
    assert run.metric() == unbroken.metric()
    assert [event.metrics.get("eval/avg_loss") for event in events] == [None, None, result.eval_loss]


def test_an_error_in_a_callback_is_raised_once_the_run_is_saved(run):
    with pytest.raises(ZeroDivisionError):
        run.through_api(callbacks=[lambda event: 1 / (event.step - 2)], checkpoint_period=100)
    assert run.saved() == [0, 3]


def test_a_batch_without_weight_is_a_step_that_changes_nothing_and_not_the_end(run):
    def masked(index, batch):
        return batch._replace(loss_weights=0 * batch.loss_weights) if index == 2 else batch

    with mishaps.with_batches(masked):
        norms = dict(run.train().metric("learning/param_norm"))
    assert norms[1] == norms[2] != norms[3]
    assert mishaps.arrays(run.checkpoint(5))["step"] == 6


@pytest.mark.slow
def test_a_stop_on_one_host_ends_both_at_the_same_saved_step(run):
    plugin = run.folder / "stopper.py"
    plugin.write_text(
        "import jax\n"
        "def register(plugin):\n"
        "    plugin.add_callback(lambda keys: lambda e: e.step == 2 and jax.process_index() == 1 and e.stop())\n"
    )
    # Streamed data makes the hosts launch a collective for each batch, also while they stop.
    keys = run.keys(plugins=[str(plugin)], per_device_batch_size=4, steps=1000, checkpoint_period=10**6)
    processes = kit.start_hosts(2, "train", *kit.arguments(keys | {"token_cache": False}))
    with contextlib.ExitStack() as stack:
        for process in processes:
            stack.callback(process.kill)
        for process in processes:
            kit.finish(process)
    assert run.saved() == [0, 4]
    assert [step for step, _ in run.metric()] == list(range(5))
