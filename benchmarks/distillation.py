"""Steps to a held-out loss with and without a teacher: python benchmarks/distillation.py FOLDER

It trains a teacher on Python's standard library. A small student then trains alone at several learning rates, and with
the teacher for half as many steps. Runs that FOLDER has already are not trained again.
"""

import argparse
from pathlib import Path

from small_runs import prepared, shape, train, tuned


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--steps", type=int, default=1600)
    options = parser.parse_args()
    folder = prepared(options.folder)

    teacher = train(folder, "teacher", steps=2000, per_device_batch_size=16, learning_rate=0.004, **shape(96, 2))
    student = shape(64, 1) | {"per_device_batch_size": 2, "data_shuffle_seed": 1}
    alone, _ = tuned(folder, f"alone-{options.steps}", steps=options.steps, **student)
    student |= {"steps": options.steps // 2, "distill_teacher_path": str(folder / "teacher"), "distill_alpha": 1.0}
    live, _ = tuned(folder, f"distilled-{options.steps // 2}", **student)
    student |= {"distill_top_k": 64, "distill_alpha": 0.8}  # Only the data tells the rarer tokens apart.
    stored, _ = tuned(folder, f"stored-{options.steps // 2}", **student)
    for result in (live, stored):
        with_teacher = (result.seconds + teacher.seconds) / alone.seconds
        print(
            f"{result.name}, in half the steps, is {alone.loss - result.loss:+.4f} below {alone.name}. It takes "
            f"{result.seconds / alone.seconds:.2f} of the time, or {with_teacher:.1f} with the teacher's training."
        )


if __name__ == "__main__":
    main()
