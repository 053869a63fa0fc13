"""A new objective: a student learns from a teacher's distribution as well as from the text.

python examples/distillation.py steps=100
maxloom train run_name=student_plugin plugins=examples/distillation.py teacher_path=runs/student_teacher
"""

import functools
import sys

import jax
import jax.numpy as jnp

from MaxText import api


def distillation_loss(
    student: api.Output, batch: api.Batch, teacher: api.Output, temperature: float = 2.0, alpha: float = 0.5
) -> tuple[jax.Array, dict[str, jax.Array]]:
    """Returns each token's loss, and its two parts for the log. All are [batch, length]."""
    student_log_probs = jax.nn.log_softmax(student.logits / temperature)
    teacher_log_probs = jax.nn.log_softmax(teacher.logits / temperature)
    divergence = (jnp.exp(teacher_log_probs) * (teacher_log_probs - student_log_probs)).sum(-1)
    # The square keeps the size of the gradient independent of the temperature.
    loss = alpha * temperature**2 * divergence + (1 - alpha) * student.cross_entropy
    return loss, {"kl_divergence": divergence, "cross_entropy": student.cross_entropy}


def from_keys(keys: api.Keys) -> api.Objective:
    if not keys["teacher_path"]:
        raise api.Refusal("Distillation needs a teacher. Add teacher_path=FOLDER.")
    loss = functools.partial(distillation_loss, temperature=keys["teacher_temperature"], alpha=keys["teacher_alpha"])
    return api.Objective(loss, teachers={"teacher": keys["teacher_path"]})


def register(plugin: api.Plugin) -> None:
    plugin.add_key("teacher_path", "", "A run, a checkpoint or a Hugging Face model with the student's tokenizer.")
    plugin.add_key("teacher_temperature", 2.0, "Softens both distributions.")
    plugin.add_key("teacher_alpha", 0.5, "The teacher's share of the loss.")
    plugin.set_objective(from_keys)


if __name__ == "__main__":
    keys = {"run_name": "student"} | dict(argument.split("=", 1) for argument in sys.argv[1:])
    teacher = api.train(**keys | {"run_name": keys["run_name"] + "_teacher"})
    objective = api.Objective(distillation_loss, teachers={"teacher": teacher.folder})
    print(api.train(objective=objective, **keys | {"base_num_decoder_layers": 1}))
