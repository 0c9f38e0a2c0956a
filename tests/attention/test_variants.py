"""Single scalings and normalisers, and the diagnostics."""

import functools

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from softmax_lab import attention
from tests.attention import oracles

Q, K, V = np.random.default_rng(1).standard_normal((3, 1, 8, 2, 4), np.float32)
close = functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=2e-5)


def test_values_worked_out_by_hand():
    scores = np.float32([-2, 0, 0.5])
    close(attention.sparsemax(scores), [0, 0.25, 0.75])
    close(attention.entmax(scores), [0, 0.3260, 0.6740], atol=5e-5)
    close(attention.sink(0 * scores), [0.25] * 3)
    close(attention.sigmoid(0 * scores), [0.25] * 3)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    scores=st.lists(st.floats(-30, 30, width=32), min_size=12, max_size=12),
    alpha=st.sampled_from([1.05, 1.5, 1.8, 2.0]),
)
def test_entmax_finds_the_threshold_that_bisection_finds(scores, alpha):
    close(
        attention.entmax(np.float32(scores), alpha=alpha), oracles.entmax(np.array(scores), alpha)
    )


@pytest.mark.parametrize("name", oracles.WEIGHTS)
def test_huge_scores_stay_finite_and_nan_is_not_hidden(name):
    normalize = attention.NORMALIZERS.bind(name)
    weights = np.asarray(normalize(np.float32([[1e30, -1e30, 0], [np.nan, 0, 0]])))
    assert np.isfinite(weights[0]).all() and weights[0, 0] > 0.8 and np.isnan(weights[1]).any()


def test_cosine_has_finite_gradients_at_a_zero_vector():
    gradient = jax.grad(lambda x: attention.attend(x, x, V, scaling="cosine").sum())
    assert np.isfinite(jax.jit(gradient)(0 * Q)).all()


def test_each_head_gets_its_own_learnt_values():
    def weights(s, logit):
        scaling = functools.partial(attention.ssmax, s=s)
        normalizer = functools.partial(attention.sink, logit=logit)
        return np.asarray(attention.weights(Q, K, scaling=scaling, normalizer=normalizer))

    both = weights(np.float32([0.7, 2]), np.float32([0.5, -1]))
    close(both[:, 0], oracles.weights(Q, K, "ssmax(s=0.7)", "sink(logit=0.5)", True)[:, 0])
    close(both[:, 1], weights(2.0, -1.0)[:, 1])


def test_diagnostics_ignore_padding_and_keep_a_vanishing_jacobian():
    q = Q * np.float32([1, 1, 1, 1, 1, 1, 20, 1])[:, None, None]
    mask = (np.arange(8) < 5) & (np.arange(8) < 7)[:, None]  # The last query sees nothing.
    found = jax.jit(lambda: attention.diagnose(q, K, scaling="none", mask=mask))()
    assert 0 < np.min(found["softmax_jacobian_norm"][..., :7]) < 1e-7
    for head, row in np.ndindex(2, 7):
        z = K[0, :5, head].astype(np.float64) @ q[0, row, head]
        p = oracles.WEIGHTS["softmax"](z)
        jacobian = -np.outer(p, p)
        np.fill_diagonal(jacobian, [p[i] * np.delete(p, i).sum() for i in range(5)])
        at = {name: np.asarray(values)[0, head, row] for name, values in found.items()}
        close(at.pop("softmax_jacobian_norm"), np.linalg.norm(jacobian), atol=0)
        assert at == pytest.approx(
            {
                "score_variance": z.var(),
                "score_range": np.ptp(z),
                "max_weight": p.max(),
                "entropy": -p @ np.log(p),
            },
            rel=1e-4,
            abs=1e-6,
        )
    assert not any(np.asarray(values)[..., 7].any() for values in found.values())
