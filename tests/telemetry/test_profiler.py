"""Profiles cover the steps that the keys name."""

from unittest import mock

import jax
import pytest
from etils import epath

from MaxText.errors import Refusal
from MaxText.telemetry import profiler
from tests import kit


def calls(first_host=True, **keys):
    """What a profiler for nsys does around steps 10 to 17: [ and ] are CUDA's calls, and w is a wait."""
    seen = []
    cuda = mock.Mock(cudaProfilerStart=lambda: seen.append("["), cudaProfilerStop=lambda: seen.append("]"))
    with (
        mock.patch.object(profiler.ctypes, "CDLL", lambda _: cuda),
        mock.patch("jax.process_index", lambda: 0 if first_host else 1),
    ):
        subject = profiler.Profiler(kit.config(profiler="nsys", **keys).telemetry, epath.Path("unused"), print)
    for step in range(10, 18):
        with subject.around(step, lambda: seen.append("w")):
            seen.append(str(step % 10))
    subject.close()
    return "".join(seen)


def test_the_profilers_keys_place_its_window(capsys):
    assert calls() == "0w[12345w]67"
    assert calls(profile_cleanly=False, skip_first_n_steps_for_profiler=5) == "01234[567]"
    assert calls(profile_cleanly=False, profiler_steps=2, profile_periodically_period=4) == "0[12]34[56]7"
    assert calls(first_host=False) == "01234567"
    assert calls(first_host=False, upload_all_profiler_results=True) == calls()
    assert calls(skip_first_n_steps_for_profiler=8) == "01234567"
    assert capsys.readouterr().err.count("No profile was taken") == 1


def test_nsys_without_cuda_is_refused():
    with mock.patch.object(profiler.ctypes, "CDLL", side_effect=OSError), pytest.raises(Refusal, match="libcudart"):
        profiler.Profiler(kit.config(profiler="nsys").telemetry, epath.Path("unused"), print)


def test_an_xplane_profile_holds_the_steps_that_were_asked_for(run):
    run.train(profiler="xplane", skip_first_n_steps_for_profiler=2, profiler_steps=2, enable_checkpointing=False)
    [profile] = (run.path / "tensorboard" / "plugins" / "profile").glob("*/*.xplane.pb")
    planes = jax.profiler.ProfileData.from_file(str(profile)).planes
    events = [event for plane in planes for line in plane.lines for event in line.events if event.name == "train"]
    assert [int(dict(event.stats)["step_num"]) for event in events] == [2, 3]
