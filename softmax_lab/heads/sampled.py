"""Losses that compare the target with a few sampled words, shared across the batch.

They train `full`'s parameters, and are evaluated with the exact softmax. Below, `y` is the target,
`s_j` are K samples from a proposal `q`, and `sp` is softplus.
"""

from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from softmax_lab import online_softmax
from softmax_lab.heads.base import Head, Hidden, Params
from softmax_lab.heads.initializers import log_table
from softmax_lab.heads.kernels.blocks import LogitBlock
from softmax_lab.heads.options import check_soft_cap
from softmax_lab.heads.sampled_base import (
    FromProposal,
    PerSample,
    PerToken,
    Proposal,
    Sampled,
    Samples,
    Targets,
    check_samples,
)
from softmax_lab.heads.vocabulary import proposals
from softmax_lab.heads.vocabulary.counts import unigram

Weights = Float[Array, " samples"] | float


def softmax_loss(target: PerToken, samples: PerSample, weights: Weights = 1.0) -> PerToken:
    """`log(exp z_y + Σ_j w_j exp z_sj) − z_y`.

    As a softplus of the odds against the target, it stays exact where the target is nearly certain.

    >>> softmax_loss(jnp.array([1e8]), jnp.array([[1e8, -jnp.inf]]), 3.0).round(4)  # log(1 + 3)
    Array([1.3863], dtype=float32)
    """
    peak, log_total = _log_sum_exp(samples, weights)
    return jax.nn.softplus(peak - target + log_total)


def logistic_loss(target: PerToken, samples: PerSample) -> PerToken:
    """`sp(−z_y) + Σ_j sp(z_sj)`: tells the target from the samples, one by one."""
    return jax.nn.softplus(-target) + jax.nn.softplus(samples).sum(axis=1)


def blackout_loss(target: PerToken, samples: PerSample) -> PerToken:
    """`−log p_y − Σ_j log(1 − p_sj)`, where p is the softmax over the target and the samples."""
    # Only the likeliest sample can have p near 1, where 1 − p would round to 0. So its term, like
    # the target's, is the softplus of its odds against all the other words.
    is_likeliest = jnp.arange(samples.shape[1]) == samples.argmax(axis=1, keepdims=True)
    likeliest = jnp.sum(samples, axis=1, where=is_likeliest)
    rest = jnp.where(is_likeliest, -jnp.inf, samples)
    log_rest = jnp.add(*_log_sum_exp(rest))
    log_samples, log_others = jnp.logaddexp(log_rest, likeliest), jnp.logaddexp(log_rest, target)
    p_rest = jnp.exp(rest - jnp.logaddexp(log_samples, target)[:, None])
    return (
        jax.nn.softplus(log_samples - target)
        + jax.nn.softplus(likeliest - log_others)
        - jnp.log1p(-p_rest).sum(axis=1)
    )


def sampled(
    counts: np.ndarray,
    dim: int,
    *,
    num_samples: int = 1024,
    proposal: Proposal = "unigram",
    soft_cap: float | None = None,
) -> Head:
    """Importance sampling, which tends to the exact loss as K grows (Bengio and Senécal, 2008)."""
    return ImportanceSampling.from_counts(counts, dim, num_samples, proposal, soft_cap)


class ImportanceSampling(FromProposal):
    """`logsumexp(z_y, z_sj − log(K q_sj)) − z_y`, which estimates Z without bias.

    Bengio and Senécal, 2008: https://doi.org/10.1109/TNN.2007.912312.
    """

    shift_invariant: ClassVar[bool] = True

    def token_losses(
        self, target_logits: PerToken, sample_logits: PerSample, targets: Targets, samples: Samples
    ) -> PerToken:
        weights = jnp.exp(-self.log_expected(samples))
        return softmax_loss(target_logits, _without_hits(sample_logits, targets, samples), weights)


def target_sampling(
    counts: np.ndarray, dim: int, *, num_samples: int = 2048, soft_cap: float | None = None
) -> Head:
    """A softmax over the batch's targets and K other tokens (Jean et al., 2015)."""
    check_samples(num_samples)
    check_soft_cap(soft_cap)
    return TargetSampling(
        vocab_size=len(counts),
        dim=dim,
        initial_bias=log_table(unigram(counts)),
        soft_cap=soft_cap,
        num_samples=num_samples,
    )


class TargetSampling(Sampled):
    """`logsumexp(z_c) − z_y` over the distinct candidates c. It is biased where K is small.

    Jean et al., 2015, section 3: https://arxiv.org/abs/1412.2007.
    """

    shift_invariant: ClassVar[bool] = True

    def draw(self, targets: Targets, key: PRNGKeyArray) -> Samples:
        return proposals.targets_and_others(key, targets, self.num_samples, self.vocab_size)

    def token_losses(
        self, target_logits: PerToken, sample_logits: PerSample, targets: Targets, samples: Samples
    ) -> PerToken:
        return softmax_loss(target_logits, _without_hits(sample_logits, targets, samples))


def nce(
    counts: np.ndarray,
    dim: int,
    *,
    num_samples: int = 1024,
    proposal: Proposal = "unigram",
    soft_cap: float | None = None,
) -> Head:
    """Noise-contrastive estimation (Mnih and Teh, 2012)."""
    return NoiseContrastive.from_counts(counts, dim, num_samples, proposal, soft_cap)


class NoiseContrastive(FromProposal):
    """`sp(−Δ_y) + Σ_j sp(Δ_sj)`, with `Δ_w = z_w − log(K q_w)`.

    Mnih and Teh, 2012: https://arxiv.org/abs/1206.6426.
    """

    @staticmethod
    def starting_odds(p: np.ndarray, q: np.ndarray, num_samples: int) -> np.ndarray:
        return q

    def token_losses(
        self, target_logits: PerToken, sample_logits: PerSample, targets: Targets, samples: Samples
    ) -> PerToken:
        return logistic_loss(
            target_logits - self.log_expected(targets), sample_logits - self.log_expected(samples)
        )


def negative_sampling(
    counts: np.ndarray,
    dim: int,
    *,
    num_samples: int = 1024,
    proposal: Proposal = "unigram",
    soft_cap: float | None = None,
) -> Head:
    """word2vec's loss (Mikolov et al., 2013), evaluated as softmax(z + log q)."""
    return NegativeSampling.from_counts(counts, dim, num_samples, proposal, soft_cap)


class NegativeSampling(FromProposal):
    """`sp(−z_y) + Σ_j sp(z_sj)`. Its optimum is `z = log(p / Kq)`, so `p = softmax(z + log q)`.

    Mikolov et al., 2013, eq. 4: https://arxiv.org/abs/1310.4546.
    """

    @staticmethod
    def starting_odds(p: np.ndarray, q: np.ndarray, num_samples: int) -> np.ndarray:
        return p / (num_samples * q)

    def token_losses(
        self, target_logits: PerToken, sample_logits: PerSample, targets: Targets, samples: Samples
    ) -> PerToken:
        return logistic_loss(target_logits, sample_logits)

    def block(self, params: Params, hidden: Hidden) -> LogitBlock:
        block = super().block(params, hidden)
        return block._replace(offset=jnp.pad(self.log_q, (0, block.rows - self.vocab_size)))


def blackout(
    counts: np.ndarray,
    dim: int,
    *,
    num_samples: int = 1024,
    proposal: Proposal = "unigram",
    soft_cap: float | None = None,
) -> Head:
    """A weighted softmax over the samples that also pushes each of them down (Ji et al., 2016)."""
    return Blackout.from_counts(counts, dim, num_samples, proposal, soft_cap)


class Blackout(FromProposal):
    """`blackout_loss` of `z − log q`. Ji et al., 2016: https://arxiv.org/abs/1511.06909."""

    shift_invariant: ClassVar[bool] = True

    def token_losses(
        self, target_logits: PerToken, sample_logits: PerSample, targets: Targets, samples: Samples
    ) -> PerToken:
        sample_logits = _without_hits(sample_logits, targets, samples)
        # The largest logit comes off first, or it could round the corrections away.
        peak = online_softmax.peak_of(sample_logits, axis=1)
        peak = jnp.maximum(peak, jax.lax.stop_gradient(target_logits))
        return blackout_loss(
            target_logits - peak - self.log_q[targets],
            sample_logits - peak[:, None] - self.log_q[samples],
        )


def _without_hits(logits: PerSample, targets: Array, samples: Array) -> PerSample:
    """Masks the padding, and the accidental hits: samples that are the token's own target."""
    return jnp.where((samples == targets[:, None]) | (samples < 0), -jnp.inf, logits)


def _log_sum_exp(logits: PerSample, weights: Weights = 1.0) -> tuple[PerToken, PerToken]:
    """`log Σ_j w_j exp z_j`, as two terms, since a large first one would swallow the second."""
    peak = online_softmax.peak_of(logits, axis=1)
    total = jnp.sum(weights * jnp.exp(logits - peak[:, None]), axis=1)
    return peak, online_softmax.log_total(total)
