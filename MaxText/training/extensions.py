"""Makes the objects that plug-ins and `api.train`'s arguments stand for, and checks that a resume still has them."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax
import xxhash

from MaxText import console, pytrees
from MaxText.errors import Refusal
from MaxText.model.weights import Tree
from MaxText.pyconfig import Config
from MaxText.pyconfig.extensions import KeyView, name_of
from MaxText.training.callbacks import UserCallback
from MaxText.training.step import TrainStep
from MaxText.training.user_objective import Objective


def callbacks(config: Config) -> list[UserCallback]:
    made = [make(KeyView(config.flat())) for make in config.extensions.callbacks]
    if wrong := [callback for callback in made if not callable(callback)]:
        raise Refusal(f"A callback is {wrong[0]!r:.60}. Give a function that takes an event.")
    return made


def objective(config: Config) -> Objective | None:
    replacement = config.extensions.replacements.get("objective")
    if replacement is None:
        return None
    if config.preference.use_dpo:
        raise Refusal(f"The objective is set by both use_dpo=true and {replacement.origin}. Keep one.")
    made = replacement.make(KeyView(config.flat()))
    if isinstance(made, Objective):
        return made
    if not callable(made):
        raise Refusal(f"The objective of {replacement.origin} is {made!r:.60}. Give a function, or an api.Objective.")
    return Objective(made)


def optimizer(config: Config, schedule: optax.Schedule) -> optax.GradientTransformation | None:
    """Returns the user's optimizer, or None. Warns of the keys that it leaves without effect."""
    replacement = config.extensions.replacements.get("optimizer")
    if replacement is None:
        return None
    keys = KeyView(config.flat())
    made = replacement.make(keys, schedule)
    if not (hasattr(made, "init") and hasattr(made, "update")):
        raise Refusal(
            f"The optimizer of {replacement.origin} is {made!r:.60}. Give an Optax transformation, such as "
            "optax.lion(3e-4)."
        )
    idle = {
        key for key in config.flat("optimizer") if key.startswith(("opt_type", "adam", "mu_", "muon_", "param_groups"))
    } - keys.read
    warn_of_idle_keys(config, idle, replacement.origin)
    return made


def has_own_learning_rate(config: Config) -> bool:
    """Returns whether the optimizer was passed to `api.train`. A plug-in's is given the keys' schedule."""
    replacement = config.extensions.replacements.get("optimizer")
    return replacement is not None and replacement.origin.startswith("api.train")


def warn_of_idle_keys(config: Config, idle: set[str], origin: str) -> None:
    for key in sorted(idle & config.given & config.changed().keys()):
        console.warn_once(f"{key} has no effect, since the optimizer comes from {origin}.")


def describe(config: Config, train_step: TrainStep, identity: Mapping[str, str]) -> dict[str, str]:
    """Returns words for each part that the user has replaced, which a checkpoint keeps for `check_resume`.

    Code cannot be compared, so they give its origin, and what can be seen of it. `identity` has the data's digests.
    """
    words = {part: replacement.origin for part, replacement in config.extensions.replacements.items()}
    if "optimizer" in words:
        state = pytrees.flat(train_step.abstract_state.opt_state)
        layout = repr(sorted((name, leaf.shape) for name, leaf in state.items()))
        words["optimizer"] += f", with {len(state)} arrays of state ({xxhash.xxh32_hexdigest(layout.encode())})"
    if "dataset" in words:
        words["dataset"] += f", with the content {identity['dataset']}"
    for name, teacher in sorted(train_step.teachers.items()):
        if not teacher.keys:
            words["objective"] += f", with {name}={teacher.path}"
    return words


def check_resume(
    config: Config, train_step: TrainStep, identity: Mapping[str, str], saved: Mapping[str, Any]
) -> set[str]:
    """Refuses a resume that lacks a plug-in, or has another optimizer, objective or dataset than the checkpoint.

    With `allow_resume_changes=[plugins]`, it returns the parts that have changed instead.
    """
    before = saved.get("extensions", {})
    now = describe(config, train_step, identity)
    changed = {part for part in before.keys() | now.keys() if before.get(part) != now.get(part)}
    if "plugins" in config.checkpoint.allow_resume_changes:
        return changed

    run = f"run_name={config.run.run_name}"
    otherwise = "choose a new run_name, or add 'allow_resume_changes=[plugins]'."
    saved_plugins = saved["keys"].get("plugins", [])
    present = {name_of(source) for source in config.run.plugins}
    if missing := [name_of(source) for source in saved_plugins if name_of(source) not in present]:
        raise Refusal(
            f"{run} was saved with the plug-in {', '.join(missing)}, which is not loaded.\n"
            f"Add 'plugins=[{','.join(saved_plugins)}]', {otherwise}"
        )
    if changed:
        lines = [
            f"  {part}: from {before.get(part, 'the keys')} then, from {now.get(part, 'the keys')} now"
            for part in sorted(changed)
        ]
        raise Refusal("\n".join([f"{run} was saved with other extensions:", *lines, f"Put them back, {otherwise}"]))
    return changed


def fitted_to_state(optimizer: optax.GradientTransformation) -> optax.GradientTransformation:
    """Returns the optimizer for `{"params": tree}`, with a state that a checkpoint can hold.

    The user's sees the tree itself, as callbacks and objectives do.
    """

    def init(params: Tree) -> Any:
        return jax.tree.map(_to_stored, optimizer.init(params["params"]))

    def update(grads: Tree, stored: Any, params: Any = None) -> tuple[Tree, Any]:
        template = jax.eval_shape(optimizer.init, params["params"])
        state = jax.tree.map(_from_stored, template, stored)
        updates, state = optimizer.update(grads["params"], state, params["params"])
        return {"params": updates}, jax.tree.map(_to_stored, state)

    return optax.GradientTransformation(init, update)


def _to_stored(leaf: Any) -> jax.Array:
    """Orbax stores neither a random key as such, nor an empty array."""
    leaf = jnp.asarray(leaf)
    if _is_key(leaf):
        return jax.random.key_data(leaf)
    return leaf if leaf.size else jnp.zeros((), leaf.dtype)


def _from_stored(like: Any, stored: jax.Array) -> jax.Array:
    if _is_key(like):
        return jax.random.wrap_key_data(stored, impl=jax.random.key_impl(jnp.zeros((), like.dtype)))
    return stored if like.size else jnp.zeros(like.shape, like.dtype)


def _is_key(leaf: Any) -> bool:
    return jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
