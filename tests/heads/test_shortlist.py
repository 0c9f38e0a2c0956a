"""The approximate index keeps the best words, and gives their exact logits."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from softmax_lab import heads
from softmax_lab.heads.prediction import sign_codes
from tests.heads.cases import assert_close

WORDS, DIM, FEW = 3000, 80, {"rank": 4, "candidates": 60}


def model(seed=0):
    """Like a language model's, both sides have a large mean and a few dominant directions."""
    rng = np.random.default_rng(seed)

    def skewed(count):
        mixing = rng.normal(size=(DIM, DIM)) / np.arange(1, DIM + 1)[:, None] ** 0.7
        return np.float32(rng.normal(size=(count, DIM)) @ mixing + 3 * rng.normal(size=DIM))

    table, hidden = skewed(WORDS) / 10, skewed(1200)
    return table, hidden[:1000], hidden[1000:], np.float32(rng.normal(size=WORDS))


def logits_of(table, hidden, bias):
    return np.float64(hidden) @ np.float64(table).T + bias


@pytest.mark.parametrize("seed", range(3))
def test_a_fiftieth_of_the_words_holds_the_best_one_and_its_logit_is_exact(seed):
    table, typical, hidden, bias = model(seed)
    index, expected = heads.shortlist(table, typical, bias, **FEW), logits_of(table, hidden, bias)
    logits, ids = map(np.asarray, index.top_k(table, hidden, 5))
    assert np.mean(ids[:, 0] == expected.argmax(axis=1)) >= 0.99
    assert_close(logits, np.take_along_axis(expected, ids, axis=1), 1e-4)
    assert np.all(np.diff(logits) <= 0)
    assert sum(leaf.nbytes for leaf in jax.tree.leaves(index)) < table.nbytes / 5


def test_banned_words_are_never_listed_whatever_their_rows_hold():
    table, typical, hidden, bias = model()
    expected = np.argsort(-logits_of(table, hidden, bias)[:, :3])
    table[3:], bias[3:] = np.nan, -np.inf
    logits, ids = heads.shortlist(table, typical, bias, **FEW).top_k(table, hidden, 5)
    np.testing.assert_array_equal(ids, np.pad(expected, [(0, 0), (0, 2)], constant_values=-1))
    np.testing.assert_array_equal(np.isfinite(logits), np.asarray(ids) >= 0)


def test_of_words_that_tie_the_first_wins_even_if_nothing_varies():
    table, typical, hidden, bias = map(np.ones_like, model())
    ids = heads.shortlist(table, typical, bias, **FEW).top_k(table, hidden, 5)[1]
    np.testing.assert_array_equal(ids, [range(5)] * len(hidden))


def test_at_full_rank_the_preview_is_exact_with_a_split_bfloat16_table_under_jit():
    table, typical, hidden, _ = (x.astype(jnp.bfloat16) for x in model())
    expected = -np.sort(-logits_of(table, hidden, 0))[:, :5]
    mesh = jax.make_mesh((2, 2), ("data", "model"), devices=jax.devices("cpu")[:4])

    @jax.jit
    def search(table, hidden):
        return heads.shortlist(table, typical[:9], rank=DIM, candidates=6).top_k(table, hidden, 5)

    with jax.set_mesh(mesh):
        logits, _ = search(
            jax.device_put(table, NamedSharding(mesh, P("model"))),
            jax.device_put(hidden.reshape(2, -1, DIM), NamedSharding(mesh, P("data"))),
        )
    assert logits.sharding.spec[0] == "data"
    assert_close(np.reshape(logits, expected.shape), expected, 1e-4)


def test_signs_estimate_a_product_without_bias():
    vectors, queries = np.float32(np.random.default_rng(0).normal(size=(2, 200, 300)))
    signs, scales = jax.jit(jax.vmap(sign_codes.encode))(vectors)
    estimates = np.asarray(scales * jax.jit(sign_codes.products)(signs.T, vectors + queries))
    exact = (vectors + queries) @ vectors.T
    assert np.mean(np.diag(estimates) / np.diag(exact)) == pytest.approx(1, abs=0.02)
    assert np.std(estimates - exact) < 0.82 * np.sqrt(600)  # The signs alone cost √(π/2 − 1).


def test_bad_input_is_refused_by_name():
    table, typical, hidden, bias = model()
    given = {"embedding": table, "hidden": typical, "bias": bias, **FEW}
    for name, value in [
        ("embedding", table[0]),
        ("hidden", typical[:, 1:]),
        ("hidden", typical[:0]),
        ("hidden", typical * np.nan),
        ("bias", bias[1:]),
        ("rank", DIM + 1),
        ("candidates", 0),
    ]:
        with pytest.raises(ValueError, match=name):
            heads.shortlist(**given | {name: value})
    index = heads.shortlist(**given)
    with pytest.raises(ValueError, match="60 candidates"):
        index.top_k(table, hidden, 61)
    with pytest.raises(ValueError, match="the shortlist's own"):
        index.top_k(table[1:], hidden, 5)
