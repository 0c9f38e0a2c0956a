"""The static loops that a GPU or TPU gets, run on the CPU against the same oracles."""

import jax
import numpy as np
import pytest

from softmax_lab import optim
from softmax_lab.heads.serialization import from_state, to_state
from tests.heads import cases
from tests.heads.cases import KEY, TOKENS, assert_close, assert_gradient, loss_and_grads
from tests.heads.small_tiles import accelerator_tiles  # noqa: F401

pytestmark = pytest.mark.usefixtures("accelerator_tiles")

ROUTED = ["adaptive", "class_based", "tree", "cnn", "char_lstm", "infrequent_normalization"]


def case_of(name):
    if name != "class_based":
        return cases.case_of(name)
    # One huge class among small ones is the worst case for a static bound.
    classes = np.random.default_rng(0).permutation(np.r_[0, 1, [2] * 30, 3:8])
    return cases.case(f"class_based(classes={tuple(classes.tolist())})")


def batches(oracle, mixed):
    """The usual targets, then batches that lie wholly in one tail or class, then one token."""
    by_rank = np.int32(np.argsort(oracle.ranks))
    lopsided = by_rank[:3], by_rank[5:17], by_rank[-9:], by_rank[-1:]
    lone = np.where(np.arange(TOKENS) == 4, by_rank[-1], np.int32(-1))
    return [mixed, *(np.resize(ids, TOKENS) for ids in lopsided), lone]


def primitives(jaxpr):
    for equation in jaxpr.eqns:
        yield equation.primitive.name
        for inner in jax.tree.leaves(equation.params):
            if hasattr(inner, "eqns"):
                yield from primitives(inner)


@pytest.mark.parametrize("name", ROUTED)
@pytest.mark.thinned(2)
def test_no_batch_drops_a_token(name):
    head, oracle, params, hidden, mixed, weights = case_of(name)
    for targets in batches(oracle, mixed):
        loss, grads = loss_and_grads(head, params, hidden, targets, weights)
        assert_close(loss, oracle.loss(params, hidden, targets, weights, KEY))

        def expected(params, hidden, targets=targets):
            return oracle.loss(params, hidden, targets, weights, KEY)

        if targets is mixed or name not in ("cnn", "char_lstm"):  # Their oracles are slow.
            assert_gradient(expected, (params, hidden), grads[:2])


@pytest.mark.parametrize("name", ["adaptive", "tree"])
def test_scores_are_the_oracles(name):
    head, oracle, params, hidden, mixed, _ = case_of(name)
    expected = oracle.log_softmax(params, hidden)
    for targets in batches(oracle, mixed):
        ids = np.abs(np.c_[targets, targets[::-1]])
        assert_close(head.score(params, hidden, ids), np.take_along_axis(expected, ids, axis=1))


def test_the_trees_sparse_gradient_is_the_dense_one():
    head, oracle, params, hidden, mixed, weights = case_of("tree")
    for targets in batches(oracle, mixed):
        loss, grads = loss_and_grads(head, params, hidden, targets, weights)
        sparse = head.value_and_sparse_grad(params, hidden, targets, weights, KEY)
        assert_close(jax.jit(optim.to_dense)(sparse), (loss, grads[:2]))


@pytest.mark.parametrize(
    ("name", "most"), [("tree", 0), ("cnn", 0), ("char_lstm", 0), ("adaptive", 1)]
)
def test_nothing_else_makes_the_host_wait(name, most):
    head, _, *arguments = case_of(name)
    found = list(primitives(loss_and_grads.trace(head, *arguments).jaxpr))
    assert "dot_general" in found
    assert found.count("while") + found.count("cond") <= most


def test_classes_of_unknown_size_drop_no_token():
    """`linen.Head` makes its head from traced tables."""
    head, oracle, params, hidden, mixed, _ = case_of("class_based")
    layout, tables = to_state(head)
    assert from_state(layout, tables).largest_class == 30
    log_prob = jax.jit(lambda tables, *rest: from_state(layout, tables).log_prob(*rest))
    expected = oracle.log_softmax(params, hidden)
    for targets in batches(oracle, mixed):
        at_targets = expected[np.arange(TOKENS), targets] * (targets >= 0)
        assert_close(log_prob(tables, params, hidden, targets), at_targets)
