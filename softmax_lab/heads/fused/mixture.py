"""The two halves of the Jensen–Shannon divergence (Agarwal et al., 2024).

With the student p, the teacher q and the mixture `m = β·q + (1 − β)·p`, the divergence is
`β·KL(q ‖ m) + (1 − β)·KL(p ‖ m)`. The mixture needs both normalisers, so these sums take a second
pass over the words.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from softmax_lab import online_softmax
from softmax_lab.heads.fused.sums import Logits, PerLogit, Sums, weighted


class Divergences(NamedTuple):
    """For each token, the part of KL(p ‖ m) and of KL(q ‖ m) that some words give."""

    student: Array
    teacher: Array

    def merged(self, other: "Divergences") -> "Divergences":
        """The sums over the words of both."""
        return Divergences(self.student + other.student, self.teacher + other.teacher)

    def across_devices(self, axes: tuple[str, ...]) -> "Divergences":
        """The sums over the words of all devices along these mesh axes."""
        return lax.psum(self, axes)


def summed(logits: Logits, sums: Sums, beta: Array) -> Divergences:
    """The part that these logits give. `sums` are those of the first pass over all words."""
    log_probs = _log_probs(logits, sums)
    pairs = zip(log_probs, _log_ratios(*log_probs, beta), strict=True)
    return Divergences(*(weighted(jnp.exp(log_p), ratio).sum(axis=0) for log_p, ratio in pairs))


def linearized(logits: Logits, at: Logits, sums: Sums, beta: Array) -> Divergences:
    """Sums whose gradient in `logits`, at `at`, is that of the two halves with m held fixed.

    That is `p · (log(p / m) − KL(p ‖ m))`, and likewise for q. The mixture minimises the halves'
    weighted sum, so holding it fixed does not change the divergence's gradient.
    """
    ratios = _log_ratios(*_log_probs(at, sums), beta)
    sides = zip(_log_probs(logits, sums), ratios, sums.mixture, strict=True)
    return Divergences(*(weighted(jnp.exp(log_p), r - kl).sum(axis=0) for log_p, r, kl in sides))


def _log_probs(logits: Logits, sums: Sums) -> tuple[PerLogit, PerLogit]:
    """log p and log q. A banned word's is finite, so that no difference of them is NaN."""
    assert logits.teacher is not None
    total = sums.others + jnp.exp(sums.target - sums.peak)
    log_p = (logits.student - sums.peak) - online_softmax.log_total(total)
    log_q = (logits.teacher - sums.teacher_peak) - online_softmax.log_total(sums.teacher_total)
    return jnp.maximum(log_p, -1e30), jnp.maximum(log_q, -1e30)


def _log_ratios(log_p: PerLogit, log_q: PerLogit, beta: Array) -> tuple[PerLogit, PerLogit]:
    """log(p / m) and log(q / m)."""
    log_m = jnp.logaddexp(jnp.log(beta) + log_q, jnp.log1p(-beta) + log_p)
    return log_p - log_m, log_q - log_m
