"""The softmax over a caller's own items, against float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from scipy import special

from softmax_lab import heads
from tests.heads import small_tiles
from tests.heads.cases import assert_close, assert_gradient
from tests.heads.small_tiles import small_tiles as _small_tiles  # noqa: F401

RNG = np.random.default_rng(0)
QUERIES, ITEMS = (np.float32(RNG.normal(size=(rows, 8))) for rows in (22, 30))
POSITIVES, IDS = np.r_[-1, RNG.integers(29, size=21)], RNG.integers(-2, 9, size=30)
LOG_Q = np.float32(np.r_[RNG.normal(size=29), np.inf])
WEIGHTS = np.float32(np.r_[RNG.uniform(0.5, 2, 21), 0])


def losses(queries, items, temperature):
    logits = np.float64(queries) @ np.float64(items).T / temperature - LOG_Q
    is_twin = (IDS[POSITIVES, None] == IDS) & (np.arange(len(items)) != POSITIVES[:, None])
    log_p = special.log_softmax(np.where(is_twin, -np.inf, logits), axis=1)
    return WEIGHTS * np.where(POSITIVES < 0, 0, -log_p[np.arange(len(queries)), POSITIVES])


def mean_loss(*point):
    return losses(*point).sum() / WEIGHTS[1:].sum()


def ours(queries, items, temperature, reduction="mean", ids=IDS):
    return heads.candidate_cross_entropy(
        queries, items, POSITIVES, ids, LOG_Q, temperature, WEIGHTS, reduction
    )


def test_the_loss_leaves_out_twins_of_the_positive_and_has_true_gradients():
    point = QUERIES, ITEMS, 0.7
    value, grads = jax.jit(jax.value_and_grad(ours, (0, 1, 2)))(*point)
    assert_close(value, mean_loss(*point))
    assert_gradient(mean_loss, point, grads)


def test_an_item_that_is_left_out_may_hold_nan():
    gradient, junk = jax.jit(jax.value_and_grad(ours, (0, 1, 2))), ITEMS.copy()
    junk[np.isposinf(LOG_Q)] = np.nan
    assert_close(gradient(QUERIES, junk, 0.7), gradient(QUERIES, ITEMS, 0.7), 0)


def test_ids_that_differ_only_past_32_bits_are_different_items():
    assert_close(ours(QUERIES, ITEMS, 1.0, "none", IDS << 40), losses(QUERIES, ITEMS, 1.0))


def test_bfloat16_items_from_every_device_are_negatives():
    mesh = jax.make_mesh((2,), ("data",), devices=jax.devices("cpu")[:2])
    point = QUERIES.astype(jnp.bfloat16), ITEMS.astype(jnp.bfloat16)
    with jax.set_mesh(mesh), small_tiles.tiles(small_tiles.ACCELERATOR):
        split = jax.device_put(point, NamedSharding(mesh, P("data")))
        value, grads = jax.jit(jax.value_and_grad(ours, (0, 1)))(*split, 0.7)
    assert_close(value, mean_loss(*point, 0.7))
    assert_gradient(lambda *point: mean_loss(*point, 0.7), point, grads, tolerance=2e-2)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("queries", QUERIES[:, 1:]),
        ("items", ITEMS[:0]),
        ("positives", POSITIVES[1:]),
        ("item_ids", IDS[1:]),
        ("item_ids", LOG_Q),
        ("log_q", LOG_Q[1:]),
        ("temperature", 0),
        ("reduction", "max"),
    ],
)
def test_bad_input_is_refused_by_name(name, value):
    given = {"queries": QUERIES, "items": ITEMS, "positives": POSITIVES}
    with pytest.raises(ValueError, match=name):
        heads.candidate_cross_entropy(**given | {name: value})
