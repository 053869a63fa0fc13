"""The trials of the routed experts: their grouped matmuls on one device, and the exchange between devices."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from MaxText.kernels import dispatch
from MaxText.kernels.exchange import ExchangeProblem, exchange_named
from MaxText.kernels.grouped_matmul import ExpertProblem, GroupedMatmul
from MaxText.kernels.grouped_matmul.runs import groups_of_tiles, rows_in_tiles
from MaxText.kernels.race.trial import Trial, normal, with_gradients
from MaxText.parallel.layout import Layout, partition

_FP8_TOLERANCE = 0.2  # Gradients keep two bits of mantissa.
_TILE = 8
_EXCHANGES_TIMED = 10


class GroupedMatmulTrial(Trial):
    """One of the experts' matrices, in uneven runs. The operands are rows, weights and the result's gradient."""

    def __init__(self, device: Any, problem: ExpertProblem, matrix: int) -> None:
        super().__init__(device)
        self.problem = problem
        self.shape = problem.shapes[matrix]
        self.gathered_axis = 2 if matrix == len(problem.shapes) - 1 else 1
        self.tolerance = _FP8_TOLERANCE if problem.recipe else Trial.tolerance
        groups = self.shape[0]
        shares = np.random.default_rng(0).uniform(0.5, 1.5, groups)
        if groups > 2:
            shares[1] = 0  # An expert that nobody has chosen.
        self.sizes = np.random.default_rng(0).multinomial(problem.rows, shares / shares.sum())
        self.groups = np.repeat(np.arange(groups), self.sizes)
        self.ranks = np.arange(problem.rows) - np.repeat(np.cumsum(self.sizes) - self.sizes, self.sizes)

    def make_operands(self) -> Any:
        rows = self.problem.rows
        _, inputs, outputs = self.shape
        dtype = self.problem.matmul.dtype
        weights = normal(1, self.shape, dtype, inputs**-0.5)
        return normal(0, (rows, inputs), dtype), weights, normal(2, (rows, outputs), dtype)

    def candidate(self, name: str, operands: Any) -> Any:
        x, weights, grad = operands
        kernel = self.problem.kernel(name, self.device)
        # Fixed bounds are for the model's own numbers, and would clip these.
        recipe = self.problem.recipe and dataclasses.replace(
            self.problem.recipe, input_bound=None, weight_bound=None, grad_bound=None
        )
        sizes = self.sizes + -self.sizes % kernel.alignment
        places = (np.cumsum(sizes) - sizes)[self.groups] + self.ranks
        sources = np.full(kernel.padded_rows(len(x), len(sizes)), len(x))
        sources[places] = np.arange(len(x))

        def in_runs(rows: jax.Array) -> jax.Array:
            """A kernel must not read what lies past the last run."""
            is_unused = np.arange(len(sources))[:, None] >= sizes.sum()
            return jnp.where(is_unused, jnp.nan, dispatch.take(rows, jnp.asarray(sources)))

        def multiply(x: jax.Array, weights: jax.Array) -> jax.Array:
            return GroupedMatmul(kernel, recipe)(x, weights, jnp.asarray(sizes, jnp.int32), self.gathered_axis)

        y, (x_grad, weight_grad) = with_gradients(multiply, (in_runs(x), weights), in_runs(grad))
        return y[places], x_grad[places], weight_grad

    def reference(self, operands: Any) -> Any:
        x, weights, grad = operands
        members = np.full((len(self.sizes), self.sizes.max()), len(x))
        members[self.groups, self.ranks] = np.arange(len(x))

        def one_expert(expert: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, ...]:
            own, matrix = expert
            rows, grads, matrix = (
                a.astype(jnp.float32) for a in (dispatch.take(x, own), dispatch.take(grad, own), matrix)
            )
            products = (rows, matrix), (grads, matrix.T), (rows.T, grads)
            return tuple(jnp.dot(a, b, precision="highest").astype(x.dtype) for a, b in products)

        y, x_grad, weight_grad = lax.map(one_expert, (members, weights))
        return y[self.groups, self.ranks], x_grad[self.groups, self.ranks], weight_grad


@dataclasses.dataclass(frozen=True)
class _Scaling:
    """`dispatch.Runs` whose experts only scale their rows, each by a factor of its own."""

    experts: int
    mesh_axes: tuple[str, ...]

    def aligned(self, sizes: jax.Array) -> jax.Array:
        return sizes + -sizes % _TILE

    def padded_rows(self, rows: int) -> int:
        return rows_in_tiles(rows, self.experts, _TILE)

    def apply(self, rows: jax.Array, weights: jax.Array, sizes: jax.Array, kernels: None) -> jax.Array:
        experts = lax.axis_index(self.mesh_axes) * self.experts + groups_of_tiles(len(rows), sizes, 1)
        return (rows * weights * jnp.cos(experts)[:, None]).astype(rows.dtype)


class ExchangeTrial(Trial):
    """Runs on the whole mesh. Its operands are each device's choices, rows, routing weights and result's gradient."""

    def __init__(self, layout: Layout, problem: ExchangeProblem) -> None:
        super().__init__(layout.device)
        self.layout = layout
        self.problem = problem
        self.by_device = partition(layout.mesh.axis_names)

    def repeats(self) -> int:
        return _EXCHANGES_TIMED  # All hosts must run a collective equally often.

    def make_operands(self) -> Any:
        problem = self.problem
        top_k, tokens = problem.choices

        def on_a_device() -> Any:
            seed = 4 * lax.axis_index(self.layout.mesh.axis_names)
            _, experts = lax.top_k(normal(seed, (tokens, problem.experts), jnp.float32), top_k)
            rows, grad = (normal(seed + own, (tokens, problem.embed), problem.dtype) for own in (1, 2))
            return experts, rows, normal(seed + 3, (tokens, top_k), jnp.float32), grad

        return self.layout.per_device(on_a_device, (), self.by_device)()

    def candidate(self, name: str, operands: Any) -> Any:
        axes = self.problem.mesh_axes
        peers = self.layout.size(axes)
        exchange = exchange_named(name, self.layout.platform)(
            _Scaling(self.problem.experts // peers, axes), axes, peers
        )

        def on_a_device(experts: jax.Array, rows: jax.Array, weights: jax.Array, grad: jax.Array) -> Any:
            def run(rows: jax.Array, weights: jax.Array) -> jax.Array:
                return exchange(experts.T, dispatch.Operands(rows, weights.T, None))

            return with_gradients(run, (rows, weights), grad)

        return self.layout.per_device(on_a_device, self.by_device, self.by_device)(*operands)

    def reference(self, operands: Any) -> Any:
        experts, rows, weights, grad = operands

        def run(rows: jax.Array, weights: jax.Array) -> jax.Array:
            return rows * (weights * jnp.cos(experts)).sum(-1, keepdims=True)

        return with_gradients(run, (rows.astype(jnp.float32), weights), grad)
