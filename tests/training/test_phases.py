"""A run with phases, through the real command."""

import json
import shutil
import signal
from unittest import mock

import jax
import numpy as np
import pytest

from MaxText import cli
from MaxText.errors import Refusal
from MaxText.training.loop import Loop
from MaxText.training.phases import build_jobs
from tests import kit, mishaps
from tests.data import samples

IDS = 1200  # Of each source. Every id occurs once.


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ledger")
    for index, name in enumerate("abc"):
        documents = np.arange(index * IDS, (index + 1) * IDS).reshape(-1, 12).tolist()
        samples.write(folder / name, "ids.jsonl", 2, documents)
    return lambda **weights: [{"name": name, "files": str(folder / name), "weight": w} for name, w in weights.items()]


class Run(mishaps.Run):
    """A run on the ledger. `batches` has what it has trained on."""

    def __init__(self, folder, keys):
        super().__init__(folder, corpus=None)
        self.own_keys = {"tokenize_train_data": False, "vocab_size": 3 * IDS, "checkpoint_period": 1} | keys
        self.batches = {}

    def keys(self, **keys):
        return kit.run_keys(self.folder, **self.own_keys | keys)

    def train(self, *arguments, **keys):
        dispatch = Loop._dispatch

        def recording(loop, step, loaded):
            self.batches[step] = kit.jax.tree.map(np.array, loaded.batch)
            return dispatch(loop, step, loaded)

        with mock.patch.object(Loop, "_dispatch", recording):
            return super().train(*arguments, **keys)

    def targets(self):
        return [token for batch in self.batches.values() for token in batch.targets[batch.loss_weights > 0].tolist()]

    def copy(self, folder, up_to):
        shutil.copytree(self.path, folder / "run")
        copy = Run(folder, self.own_keys)
        for step in set(copy.saved()) - set(range(up_to + 1)):
            shutil.rmtree(copy.checkpoint(step))
        return copy


def three_phases(mixture):
    return {
        "data_mixture": mixture(a=3, b=1),
        "phases": [
            {"start_step": 3, "data_mixture": mixture(b=1, c=1), "rewarmup_steps": 2},
            {"start_step": 6, "max_target_length": 32, "global_batch_size": 16, "rope_max_timescale": 500},
        ],
        "steps": 9,
        "ema_decay": 0.75,
        "lr_schedule_type": "constant",
        "warmup_steps": 0,
    }


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, mixture):
    return Run(tmp_path_factory.mktemp("phases"), three_phases(mixture)).train()


def assert_same_state(checkpoint, other):
    wanted = mishaps.arrays(other)
    assert any(name.startswith("buffers/ema/") for name in wanted)
    np.testing.assert_equal(mishaps.arrays(checkpoint), wanted)


def test_each_phase_has_its_keys(unbroken):
    assert [unbroken.batches[step].inputs.shape for step in (5, 6)] == [(8, 16), (16, 32)]
    assert [phase for _, phase in unbroken.metric("learning/phase")] == [0] * 3 + [1] * 3 + [2] * 3
    assert [count for _, count in unbroken.metric("perf/per_device_tokens")] == [128] * 6 + [512] * 3
    rates = [rate for _, rate in unbroken.metric("learning/current_learning_rate")]
    np.testing.assert_allclose(rates, 0.01 * np.array([1, 1, 1, 0, 0.5, 1, 1, 1, 1]))
    assert unbroken.metric("data/tokens")[-1] == (8, len(unbroken.targets()))


def test_the_average_follows_its_formula(unbroken):
    before, after = (mishaps.arrays(unbroken.checkpoint(step)) for step in (6, 7))
    names = [name.removeprefix("params/params/") for name in after if name.startswith("params/")]
    for name in names:
        wanted = 0.75 * before[f"buffers/ema/{name}"] + 0.25 * after[f"params/params/{name}"]
        np.testing.assert_allclose(after[f"buffers/ema/{name}"], wanted, rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize("last_saved", [1, 2, 3, 4, 5, 6])
def test_a_resume_on_either_side_of_a_boundary_is_exact(tmp_path, unbroken, last_saved):
    resumed = unbroken.copy(tmp_path, up_to=last_saved).train()
    assert list(resumed.batches) == list(range(last_saved + 1, 9))
    assert resumed.metric() == unbroken.metric()
    assert_same_state(resumed.checkpoint(8), unbroken.checkpoint(8))


@pytest.mark.parametrize(
    "mode",
    [
        pytest.param(samples.CACHED, marks=pytest.mark.exhaustive),
        pytest.param(samples.STREAMED, marks=pytest.mark.exhaustive),
    ],
    ids=["cached", "streamed"],
)
def test_a_killed_run_ends_as_the_unbroken_one_and_two_hosts_get_its_batches(tmp_path, mixture, mode):
    keys = three_phases(mixture) | mode | {"async_checkpointing": False}
    unbroken = Run(tmp_path / "unbroken", keys)
    kit.finish(kit.start("train", *kit.arguments(unbroken.keys())))
    killed = Run(tmp_path / "killed", keys)
    for step in (2, 4, 5, 7) if mode is samples.CACHED else (3, 6):
        process = kit.start("train", *kit.arguments(killed.keys()))
        assert any(f"completed step: {step}," in line for line in process.stdout)
        process.kill()
        kit.finish(process, -signal.SIGKILL)
    kit.finish(kit.start("train", *kit.arguments(killed.keys())))
    assert killed.metric() == unbroken.metric()
    assert_same_state(killed.checkpoint(8), unbroken.checkpoint(8))

    shared = unbroken.copy(tmp_path / "shared", up_to=1)
    for process in kit.start_hosts(2, "train", *kit.arguments(shared.keys(per_device_batch_size=4))):
        kit.finish(process)
    assert shared.metric("learning/total_weights") == unbroken.metric("learning/total_weights")
    if mode is samples.CACHED:  # For streams, several hosts estimate these from the first one's.
        assert shared.metric("data/tokens/c") == unbroken.metric("data/tokens/c")
    np.testing.assert_allclose(shared.metric(), unbroken.metric(), rtol=2e-5)


@pytest.mark.parametrize("mode", [samples.CACHED, samples.STREAMED], ids=["cached", "streamed"])
@pytest.mark.slow
def test_a_branch_and_a_changed_resume_keep_each_place(tmp_path, mixture, mode):
    stable = Run(tmp_path / "stable", {"data_mixture": mixture(a=1, b=1)} | mode).train()
    state = str(stable.checkpoint(3))
    seen = set(Run.targets(mock.Mock(batches={step: stable.batches[step] for step in range(4)})))
    reweighted = {"data_mixture": mixture(a=3, c=1)} | mode

    branch = Run(tmp_path / "branch", reweighted).train(load_full_state_path=state)
    resumed = stable.copy(tmp_path / "resumed", up_to=3).train(allow_resume_changes=["data_mixture"], **reweighted)
    assert branch.targets() == resumed.targets() and not seen & set(branch.targets())
    assert {token // IDS for token in branch.targets()} == {0, 2}
    assert branch.metric("data/tokens")[-1] == (5, len(seen) + len(branch.targets()))

    unchanged = Run(tmp_path / "unchanged", stable.own_keys).train(load_full_state_path=state)
    assert unchanged.metric() == stable.metric()[4:]
    afresh = Run(tmp_path / "afresh", stable.own_keys).train(load_full_state_path=state, restart_data=True)
    np.testing.assert_array_equal(afresh.batches[4], stable.batches[0])


@pytest.mark.slow
def test_a_branch_rewarms_with_the_optimizers_state_and_resumes_inside_the_ramp(tmp_path, mixture):
    keys = {"data_mixture": mixture(a=1), "lr_schedule_type": "constant", "warmup_steps": 0}
    stable = Run(tmp_path / "stable", keys).train(steps=2)
    keys |= {"load_full_state_path": str(stable.path), "rewarmup_steps": 2}
    branch = Run(tmp_path / "branch", keys).train()
    np.testing.assert_allclose(
        branch.metric("learning/current_learning_rate"), [(2, 0), (3, 0.005), (4, 0.01), (5, 0.01)]
    )
    assert {int(value) for name, value in mishaps.arrays(branch.checkpoint(5)).items() if name.endswith("count")} == {6}
    assert branch.copy(tmp_path, up_to=2).train().metric() == branch.metric()


@pytest.mark.slow
def test_the_batch_ramps_up_by_maxtexts_keys(tmp_path, mixture):
    keys = {"enable_rampup_batch_size": True, "per_device_batch_size_start": 4, "per_device_batch_size_increment": 2}
    run = Run(tmp_path, keys | {"data_mixture": mixture(a=1), "global_rampup_samples": 24, "steps": 7}).train()
    assert [len(batch.inputs) for batch in run.batches.values()] == [4, 4, 4, 6, 6, 8, 8]
    assert len(set(run.targets())) == len(run.targets())


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"phases": [{"start_step": 2, "base_emb_dim": 64}]}, "base_emb_dim cannot change in a phase"),
        ({"phases": [{"start_step": 3}, {"start_step": 2}]}, "Each must be later"),
        ({"phases": [{"max_target_length": 8}]}, "start_step: Field required"),
        ({"phases": [{"start_step": 2, "max_target_length": "long"}]}, "at start_step 2: max_target_length="),
        ({"phases": [{"start_step": 2, "global_batch_size": 12}]}, "In the phase from step 2: global_batch_size=12"),
        ({"phases": [{"start_step": 2, "data_mixture": [{"name": "x", "files": "absent", "weight": 1}]}]}, "absent"),
        ({"phases": [{"start_step": 2, "data_mixture": [{"name": "x", "weight": 1}]}]}, "files"),
        ({"phases": [{"start_step": 60, "max_target_length": 8}]}, "the run ends after 6 steps"),
        (
            {"phases": [{"start_step": 2, "per_device_batch_size": 10**6, "max_target_length": 10**6}]},
            "In the phase from step 2",
        ),
        ({"enable_rampup_batch_size": True, "per_device_batch_size_start": 3}, "does not rise to"),
        ({"rewarmup_steps": 2}, "this one is new"),
        ({"use_ema": True}, "use_ema chooses the weights of load_parameters_path"),
    ],
)
def test_a_bad_phase_is_refused_before_any_step(tmp_path, mixture, capsys, keys, message):
    run = Run(tmp_path, {"data_mixture": mixture(a=1)} | keys).train(exit_code=2)
    assert message in capsys.readouterr().err
    assert not run.batches and not run.saved()


def test_inspect_data_shows_every_phase_as_training_reads_it(tmp_path, unbroken):
    keys = unbroken.keys(base_output_directory=tmp_path, batches_file=tmp_path / "rows.jsonl")
    with kit.on_devices(1):
        assert cli.main(["inspect_data", *kit.arguments(keys)]) == 0
    rows = [json.loads(line) for line in (tmp_path / "rows.jsonl").read_text().splitlines()]
    assert [row["inputs"] for row in rows] == [
        row for batch in unbroken.batches.values() for row in batch.inputs.tolist()
    ]


def test_weights_open_with_the_keys_of_their_own_phase(tmp_path, unbroken, capsys):
    def exported(name, *arguments):
        with kit.on_devices(1):
            assert cli.main(["export", *map(str, arguments), f"export_path={tmp_path / name}"]) == 0
        fields = json.loads((tmp_path / name / "config.json").read_text())
        return fields["max_position_embeddings"], fields.get("rope_theta") or fields["rope_parameters"]["rope_theta"]

    assert exported("last", f"load_parameters_path={unbroken.path}") == (32, 500)
    assert exported("early", f"load_parameters_path={unbroken.checkpoint(5)}") == (16, 10_000)
    (tmp_path / "project.yml").write_text(json.dumps(unbroken.keys(rope_max_timescale=10_000)))
    assert exported("by_file", tmp_path / "project.yml") == (32, 500)

    damaged = unbroken.copy(tmp_path / "damaged", up_to=6)
    mishaps.flip(mishaps.largest_file(damaged.checkpoint(6) / "items"))
    assert cli.main(["export", f"load_parameters_path={damaged.path}", f"export_path={tmp_path / 'no'}"]) == 2
    assert f"that is: load_parameters_path={damaged.checkpoint(5)}" in capsys.readouterr().err


def test_a_phase_that_pairs_other_rotary_channels_or_drops_their_base_is_refused():
    entry = {"start_step": 3, "rope_type": "yarn"}
    with pytest.raises(Refusal, match="changes which channels RoPE pairs.*Set rope_interleave=false in that phase"):
        build_jobs(kit.config(phases=[entry | {"rope_interleave": True}]), jax.devices()[:1])
    entry["rope_interleave"] = False
    assert len(build_jobs(kit.config(phases=[entry]), jax.devices()[:1])) == 2
    with pytest.raises(Refusal, match="Set rope_theta=500000, or the base that you mean"):
        build_jobs(kit.config(phases=[entry], rope_max_timescale=500_000), jax.devices()[:1])
