"""Heads, trained as a user would, recover distributions that are known."""

import dataclasses

import jax
import numpy as np
import optax
import pytest
from scipy import optimize, special

from softmax_lab import heads, optim
from tests import compiler
from tests.heads import cases
from tests.heads.cases import one_platform  # noqa: F401


def fit(head, vectors, rate, batches):
    optimizer = optim.lazy_adam(
        lambda step: rate * optax.cosine_decay_schedule(1, len(batches[0]))(step)
    )

    def step(state, batch):
        ((params, vectors), moments), (contexts, targets, key) = state, batch
        _, grads = head.value_and_sparse_grad(params, vectors[contexts], targets, key=key)
        by_vectors = optim.to_dense(optim.embedding_grad(vectors, contexts, grads[1]))
        updates, moments = optimizer.update((grads[0], by_vectors), moments)
        return (optim.apply_updates((params, vectors), updates), moments), None

    start = head.init(cases.KEY), vectors
    return head.log_softmax(*jax.lax.scan(step, (start, optimizer.init(start)), batches)[0][0])


def train(head, truth, steps, rate, *, batch=64, compiler_options=None):
    """Fits the head and one hidden state for each context to draws from `truth[context]`."""
    rng = np.random.default_rng(0)
    contexts = rng.integers(len(truth), size=(steps, batch))
    targets = (rng.random((steps, batch, 1)) > truth.cumsum(axis=1)[contexts]).sum(axis=2)
    vectors = np.float32(rng.normal(size=(len(truth), head.dim)))
    batches = contexts, targets, jax.random.split(cases.KEY, steps)
    return np.asarray(jax.jit(fit, compiler_options=compiler_options)(head, vectors, rate, batches))


def divergence(truth, log_p):
    return np.sum(truth * (np.log(truth) - log_p)) / len(truth)


@pytest.mark.parametrize(
    "spec", [*cases.BUILT_IN, "adaptive(cutoffs=(6,))", "differentiated(cutoffs=(6,))"]
)
@pytest.mark.thinned(2)
def test_a_head_closes_nine_tenths_of_the_gap_from_unigram_to_truth(spec):
    # BlackOut's own optimum is far from a truth that one word dominates: see the next test.
    size, spread = (64, 1) if spec == "blackout" else (16, 2)
    truth = special.softmax(spread * np.random.default_rng(1).normal(size=(4, size)), axis=1)
    unigram = truth.mean(axis=0)
    head = heads.make(spec, counts=unigram, dim=16, words=cases.spellings(size))
    learnt = train(head, truth, 120, 0.005 if spec == "cnn" else 0.03)
    assert divergence(truth, learnt) < 0.1 * divergence(truth, np.log(unigram))


def test_blackout_overrates_a_dominant_word_as_much_as_its_formula_says():
    """With many samples and no hits among them, its loss is `log Σ_{w ≠ y} exp z_w − z_y`."""
    truth = np.array([[0.4, 0.2, 0.2, 0.1, 0.1]])
    others = 1 - np.eye(5)
    best = optimize.minimize(lambda z: truth[0] @ (np.log(others @ np.exp(z)) - z), np.zeros(5))
    head = heads.make("blackout", counts=truth[0], dim=2)
    learnt = train(head, truth, 1000, 0.05, compiler_options=compiler.FOR_LONG_RUNS)
    np.testing.assert_allclose(np.exp(learnt[0]), special.softmax(best.x), atol=0.03)
    assert np.exp(learnt[0, 0]) > 0.5


@pytest.mark.parametrize("name", ["sampled", "nce", "negative_sampling", "blackout"])
@pytest.mark.thinned(2)
def test_a_skewed_proposal_is_corrected_for(name):
    truth = special.softmax(np.linspace(0, 2, 24))[None]
    head = heads.make(name, counts=2.0 ** -np.linspace(0, 7, 24), dim=2, num_samples=128)
    uncorrected = dataclasses.replace(head, log_q=0 * head.log_q - np.float32(np.log(24)))
    assert divergence(truth, train(head, truth, 1000, 0.05)) < 0.01
    assert divergence(truth, train(uncorrected, truth, 1000, 0.05)) > 0.1
