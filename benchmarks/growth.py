"""Held-out loss of a grown model against the same one from scratch: python benchmarks/growth.py FOLDER

The small model and the grown one together get 0.8 of the FLOPs of the run from scratch. Each of the three runs has its
learning rate tuned. Runs that FOLDER has already are not trained again.
"""

import argparse
from pathlib import Path

from small_runs import SHARED, prepared, shape, tuned

from MaxText import api, pyconfig
from MaxText.model import cost
from MaxText.model.architecture import build_spec

_SMALL = shape(64, 2)
_LARGE = shape(96, 4)
_BATCH = {"per_device_batch_size": 8}
_SHARE_OF_SMALL = 0.3
_SHARE_OF_GROWN = 0.5


def flops(sizes: dict[str, int]) -> float:
    """Returns the FLOPs of training on one token."""
    spec = build_spec(pyconfig.load(pyconfig.Request(overrides=SHARED | sizes)))
    return cost.weight_flops(spec) + cost.attention_flops(spec, SHARED["max_target_length"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--steps", type=int, default=1500)
    options = parser.parse_args()
    folder = prepared(options.folder)
    steps = options.steps

    scratch, _ = tuned(folder, f"scratch-{steps}", steps=steps, **_BATCH | _LARGE)
    small_steps = int(_SHARE_OF_SMALL * steps * flops(_LARGE) / flops(_SMALL))
    small, _ = tuned(folder, f"small-{small_steps}", steps=small_steps, **_BATCH | _SMALL)
    start = folder / f"grown-from-{small.name}"
    if not start.exists():
        source = str(folder / small.name)
        api.grow(base_output_directory=str(folder), run_name=start.name, load_parameters_path=source, **_LARGE)
    keys = {"steps": int(_SHARE_OF_GROWN * steps), "load_parameters_path": str(start)}
    grown, _ = tuned(folder, f"grown-{steps}", **keys | _BATCH | _LARGE)
    print(
        f"With 0.8 of the FLOPs, {grown.name} is {scratch.loss - grown.loss:+.4f} below {scratch.name}. "
        f"With {small.name}, it takes {(small.seconds + grown.seconds) / scratch.seconds:.2f} of the time."
    )


if __name__ == "__main__":
    main()
