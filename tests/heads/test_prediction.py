"""Sampling, pruned search and ranks, against each head's distribution in float64."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from scipy import special, stats

from softmax_lab import heads
from softmax_lab.heads.prediction import class_search, methods, tree_search
from softmax_lab.heads.prediction.exclusion import Exclusion
from tests.heads import cases
from tests.heads.cases import KEY, SIZE, TOKENS, assert_close, case_of
from tests.heads.small_tiles import small_tiles  # noqa: F401

PRUNED = ["tree", "class_based"]
NOTHING = np.full((TOKENS, 4), -1)  # The contract's tests compile `top_k` for this shape.


def cut(log_p, temperature, top_k, top_p):
    """The distribution that `sample` promises, by sorting."""
    order = np.argsort(-log_p, kind="stable")[: 1 if temperature == 0 else top_k]
    p = special.softmax(log_p[order] / (temperature or 1))
    p[np.cumsum(p) - p >= top_p] = 0
    return np.bincount(order, p / p.sum(), len(log_p))


def assert_drawn_from(ids, p):
    seen = np.bincount(np.ravel(ids), minlength=len(p))
    assert not seen[p == 0].any()
    assert stats.binom.cdf(seen, seen.sum(), p).min() > 1e-5
    assert stats.binom.sf(seen - 1, seen.sum(), p).min() > 1e-5


def assert_best(found, log_p):
    """Any of the words that tie will do, but none twice."""
    log_probs, ids = map(np.asarray, found)
    expected = -np.sort(-log_p)[:, : ids.shape[1]]
    assert_close(log_probs, expected, 1e-4)
    np.testing.assert_array_equal(ids == -1, expected == -np.inf)
    assert_close(np.where(ids < 0, -np.inf, np.take_along_axis(log_p, ids, 1)), expected, 1e-4)
    assert all(len(set(row[row >= 0])) == np.sum(row >= 0) for row in ids)


@pytest.mark.parametrize(("name", "top_k"), [("full", None), ("full", 6), ("adaptive", None)])
def test_each_row_is_cut_by_its_own_temperature_and_top_p(name, top_k):
    head, oracle, params, hidden, *_ = case_of(name)
    settings = np.array([(1, 0.6), (0.5, 0.9), (3, 1), (0, 0.5), (1, 1e-6)])
    many = np.broadcast_to(hidden[:5, None], (5, 2000, head.dim))
    ids = head.sample(params, many, KEY, settings[:, :1], top_k=top_k, top_p=settings[:, 1:])
    for own, log_p, (temperature, top_p) in zip(
        np.asarray(ids), oracle.log_softmax(params, hidden), settings, strict=False
    ):
        assert_drawn_from(own, cut(log_p, temperature, top_k, top_p))


def test_traced_temperatures_descend_search_and_stream_in_one_batch():
    head, oracle, params, hidden, *_ = case_of("class_based")
    temperatures, many = np.float32([[1], [0], [2]]), np.repeat(hidden[:3, None], 2000, axis=1)
    ids = jax.jit(head.sample)(params, many, KEY, temperatures)
    for own, log_p, (temperature,) in zip(
        np.asarray(ids), oracle.log_softmax(params, hidden), temperatures, strict=False
    ):
        assert_drawn_from(own, cut(log_p, temperature, None, 2))


def test_a_nucleus_among_ties_keeps_the_first_words():
    head, _, params, hidden, *_ = case_of("full")
    flat, many = jax.tree.map(np.zeros_like, params), np.zeros((5, 2000, head.dim), "f")
    ids = head.sample(flat, many, KEY, np.ones((5, 1)), top_p=np.full((5, 1), 0.2))
    assert_drawn_from(ids, cut(np.zeros(SIZE), 1, None, 0.2))
    np.testing.assert_array_equal(head.top_k(flat, hidden, 3, NOTHING)[1], [[0, 1, 2]] * TOKENS)


@pytest.mark.parametrize("name", PRUNED)
@pytest.mark.parametrize("scale", [0, 0.02, 1, 30])
def test_a_pruned_search_is_exact_from_flat_to_peaked(name, scale):
    head, oracle, params, hidden, *_ = case_of(name)
    for seed in range(5):
        rng = np.random.default_rng(seed)
        own = cases.like(params, rng, scale / 4)
        log_p = oracle.log_softmax(own, hidden)
        exclude = np.c_[np.argsort(-log_p)[:, :2], rng.integers(SIZE, size=(TOKENS, 2))]
        np.put_along_axis(log_p, exclude, -np.inf, axis=1)
        assert_best(head.top_k(own, hidden, 3, exclude), log_p)


@pytest.mark.parametrize("name", ["full", "adaptive", *PRUNED])
def test_a_nan_spoils_only_its_own_row(name):
    head, oracle, params, hidden, *_ = case_of(name)
    log_probs, ids = head.top_k(params, np.r_[hidden[:1] * np.nan, hidden[1:]], 3, NOTHING)
    assert np.isnan(log_probs[0]).all()
    assert_best((log_probs[1:], ids[1:]), oracle.log_softmax(params, hidden[1:]))


@pytest.mark.parametrize("name", PRUNED)
def test_a_search_that_gives_up_scores_every_word(name, monkeypatch):
    monkeypatch.setattr(tree_search, "STEPS_TOGETHER", 1)
    monkeypatch.setattr(class_search, "FEWEST_ROUNDS", 0)
    head, oracle, params, hidden, *_ = case_of(name)
    assert_best(head.top_k(params, hidden[:2], 5), oracle.log_softmax(params, hidden[:2]))


def test_hard_tokens_are_searched_alone_each_with_its_own_exclusions(monkeypatch):
    for name, value in {"STEPS_TOGETHER": 1, "WIDTH_ALONE": 4, "MOST_VISITED": 1000}.items():
        monkeypatch.setattr(tree_search, name, value)
    head, oracle, params, hidden, *_ = case_of("tree")
    order = np.argsort(-oracle.log_softmax(params, hidden[:3]), axis=1)
    exclusion = Exclusion.for_each(jnp.asarray(order[:, :1]), SIZE)
    found = jax.jit(lambda: head._search(params, jnp.asarray(hidden[:3]), 5, exclusion))()
    assert found.is_proved.all() and np.array_equal(found.ids, order[:, 1:6])


def test_a_class_that_is_larger_than_the_search_expects_is_still_searched():
    """That happens where a head is built from traced tables, as `linen.Head` builds it."""
    head, oracle, params, hidden, *_ = case_of("class_based")
    head = dataclasses.replace(head, largest_class=1)
    assert np.diff(head.bounds).max() > class_search.PIECE_ROWS * 3
    assert_best(head.top_k(params, hidden[:2], SIZE), oracle.log_softmax(params, hidden[:2]))


@pytest.mark.parametrize(
    ("name", "kind"), [("tree", AxisType.Explicit), ("class_based", AxisType.Auto)]
)
def test_a_hierarchy_predicts_in_bfloat16_on_a_mesh(name, kind):
    head, oracle, params, hidden, *_ = case_of(name)
    params, hidden = jax.tree.map(lambda x: x.astype(jnp.bfloat16), (params, hidden[:6]))
    log_p, exclude = oracle.log_softmax(params, hidden), np.arange(3, SIZE)
    mesh = jax.make_mesh((2,), ("data",), (kind,), devices=jax.devices("cpu")[:2])
    batches = hidden, np.repeat(hidden[:1], 3000, axis=0)
    with jax.set_mesh(mesh):
        few, many = jax.device_put(batches, NamedSharding(mesh, P("data")))
        head = jax.device_get(head)
        found, ids = head.top_k(params, few, 5, exclude), head.sample(params, many, KEY)
    assert_drawn_from(ids, np.exp(log_p[0]))
    assert not np.array_equal(*np.reshape(ids, (2, -1)))
    log_p[:, exclude] = -np.inf
    assert_best(found, log_p)


@pytest.mark.parametrize("name", ["full", "adaptive", *PRUNED])
def test_target_rank_counts_the_likelier_words_that_are_not_excluded(name):
    head, oracle, params, hidden, targets, _ = case_of(name)
    log_p, rng = oracle.log_softmax(params, hidden), np.random.default_rng(0)
    exclude = rng.integers(-2 * SIZE, SIZE, size=(TOKENS, 70))
    exclude = exclude[0, :19] if name in ("adaptive", "tree") else exclude
    is_above = log_p > log_p[np.arange(TOKENS), targets, None]
    is_above &= ~(np.arange(SIZE)[:, None] == exclude[..., None, :]).any(axis=-1)
    places = np.where((targets[:, None] == exclude).any(axis=1), SIZE, is_above.sum(axis=1))
    expected = np.r_[SIZE, np.where(targets < 0, -1, places)[1:]]
    ranks = head.target_rank(params, hidden, np.r_[SIZE, targets[1:]], exclude=exclude)
    np.testing.assert_array_equal(ranks, expected)


@pytest.mark.parametrize("name", ["full", "adaptive", "class_based", "tree", "differentiated"])
def test_a_rank_among_ties_is_the_place_in_top_k(name):
    head, _, params, hidden, *_ = case_of(name)
    constant, hidden = (
        jax.tree.map(np.zeros_like, params),
        np.resize(hidden, (SIZE, hidden.shape[1])),
    )
    exclude = np.tile([3, 20], (SIZE, 1))
    ranks = np.asarray(head.target_rank(constant, hidden, np.arange(SIZE), exclude=exclude))
    listed = np.asarray(head.top_k(constant, hidden, SIZE - 2, exclude)[1][0])
    assert ranks[listed].tolist() == list(range(SIZE - 2))
    assert ranks[[3, 20]].tolist() == [SIZE, SIZE]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("top_k", value) for value in (0, 2.5, True)),
        *(("top_p", value) for value in (0, 1.5, np.nan, np.full(3, 0.5))),
        *(("temperature", value) for value in (-1, np.nan, np.ones(3), np.array(["hot"]))),
    ],
)
def test_a_bad_sampling_option_is_refused_by_name(name, value):
    head, _, params, hidden, *_ = case_of("full")
    with pytest.raises(ValueError, match=name):
        head.sample(params, hidden, KEY, **{name: value})


def test_a_shared_exclude_list_is_not_copied_for_each_query():
    head = heads.make("full", counts=np.ones(200_000), dim=4)
    shapes = jax.eval_shape(head.init, KEY), jnp.zeros((4096, 4)), jnp.arange(100_000)

    def both(params, hidden, exclude):
        ranks = head.target_rank(params, hidden, jnp.arange(4096), exclude=exclude)
        return head.top_k(params, hidden, 10, exclude), ranks

    memory = jax.jit(both).lower(*shapes).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 4096 * 100_000 / 10


@pytest.mark.parametrize(("name", "programs"), [("full", 1), ("adaptive", 2), ("tree", 3)])
def test_temperatures_that_are_sampled_in_one_way_share_a_program(name, programs, monkeypatch):
    traces = []

    def traced(head, params, hidden, *_):
        traces.append(head)
        return jnp.zeros(len(hidden), int)

    monkeypatch.setattr(methods, "sample", traced)
    head, _, params, hidden, *_ = case_of(name)
    for temperature in (0, 0.5, 1, 2):
        head.sample(params, hidden[:13], KEY, temperature)  # No other test samples 13 rows.
    assert len(traces) == programs
