"""The TPU's way of looking up tokens, on CPU devices."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from MaxText.kernels import embedding
from tests import kit
from tests.parallel.test_axes import check, slow


@pytest.fixture
def gathered_tables(monkeypatch):
    """The shape of each table that a device comes to hold."""
    shapes, rows = [], embedding._rows
    monkeypatch.setattr(embedding, "_GATHERS_THE_TABLE", {"cpu"})
    monkeypatch.setattr(embedding, "_rows", lambda *operands: shapes.append(operands[1].shape) or rows(*operands))
    return shapes


@pytest.mark.parametrize(
    ("text", "shape"),
    [
        ("data=2 tensor=2", {}),
        slow("sequence=2 tensor_transpose=2", {}),
        slow("expert=2 tensor_sequence=2", {"logits_via_embedding": True, "trainable_position_size": 16}),
        slow("pipeline=2 fsdp_transpose=2", {}),
    ],
    ids=str,
)
def test_a_step_with_gathered_tables_equals_the_single_device(text, shape, gathered_tables):
    check(text, vocab_size=24, **shape)
    assert {columns for _, columns in gathered_tables} == {kit.TINY["base_emb_dim"]}


def test_a_table_with_more_rows_than_tokens_stays_split(gathered_tables):
    kit.job(8).lower()
    assert not gathered_tables


def test_a_frequent_token_keeps_its_whole_gradient(gathered_tables):
    layout, ids = kit.job(2).model.execution.layout, np.zeros((2, 1024), np.int32)
    gradient = jax.jit(jax.grad(lambda table: embedding.look_up(layout, table, ids, jnp.bfloat16).astype(float).sum()))
    np.testing.assert_array_equal(gradient(jnp.ones((3, 8)))[:, 0], [ids.size, 0, 0])
    assert gathered_tables
