"""Losses that pull log Z towards a constant, so that a logit alone can stand for log p.

Self-normalisation is from Devlin et al. (2014), https://aclanthology.org/P14-1129/. Infrequent
normalisation is from Andreas and Klein (2015), in the form that Chen et al. (2015) give it,
https://arxiv.org/abs/1512.04906.
"""

import math
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, PRNGKeyArray

from softmax_lab.errors import require
from softmax_lab.heads import fused
from softmax_lab.heads.base import Head, Key, Params
from softmax_lab.heads.full import Full
from softmax_lab.heads.initializers import log_table
from softmax_lab.heads.kernels import gathered, routing
from softmax_lab.heads.options import check_soft_cap
from softmax_lab.heads.pytree import static
from softmax_lab.heads.tokens import Tokens, weighted_losses
from softmax_lab.heads.vocabulary.counts import unigram

MAX_STRENGTH = 1e30
"""The bound on α, 1/α and α/γ, beyond which float32 could not hold the loss."""


def self_normalized(
    counts: np.ndarray, dim: int, *, alpha: float = 0.1, soft_cap: float | None = None
) -> Head:
    """The exact loss plus α (log Z)², also called z-loss (Devlin et al., 2014)."""
    require(0 <= alpha <= MAX_STRENGTH, f"alpha must be from 0 to {MAX_STRENGTH}, not {alpha}.")
    check_soft_cap(soft_cap)
    bias = log_table(unigram(counts))
    return SelfNormalized(
        vocab_size=len(counts), dim=dim, initial_bias=bias, alpha=alpha, soft_cap=soft_cap
    )


def infrequent_normalization(
    counts: np.ndarray,
    dim: int,
    *,
    alpha: float = 1.0,
    gamma: float = 0.1,
    soft_cap: float | None = None,
) -> Head:
    """Computes Z for a fraction γ of the tokens only (Andreas and Klein, 2015)."""
    require(alpha > 0, f"alpha must be above 0, not {alpha}: nothing else holds the logits down.")
    require(0 < gamma <= 1, f"gamma must be above 0 and at most 1, not {gamma}.")
    require(
        max(1 / alpha, alpha / gamma) <= MAX_STRENGTH,
        f"1/alpha and alpha/gamma must be at most {MAX_STRENGTH}: alpha={alpha}, gamma={gamma}.",
    )
    check_soft_cap(soft_cap)
    bias = log_table(unigram(counts)) + 1 / (2 * alpha)  # Where the loss pulls log Z.
    return InfrequentNormalization(
        vocab_size=len(counts),
        dim=dim,
        initial_bias=bias,
        alpha=alpha,
        gamma=gamma,
        soft_cap=soft_cap,
    )


def fraction_of(
    live: Bool[Array, " tokens"], gamma: float, key: PRNGKeyArray
) -> Bool[Array, " tokens"]:
    """Every (1/γ)th live token from a random start: each has chance γ, and the count is steady."""
    passed = jnp.floor(jnp.arange(live.size + 1) * gamma + jax.random.uniform(key))
    return live & ((jnp.diff(passed) > 0)[jnp.cumsum(live) - 1] | (gamma == 1))


class SelfNormalized(Full):
    """`log Z − z_y + α (log Z)²`."""

    alpha: float = static()

    def batch_loss(self, params: Params, tokens: Tokens, key: Key) -> Array:
        return self._cross_entropy(params, tokens, z_loss=self.alpha)


class InfrequentNormalization(Full):
    """`−z_y`, plus `(α / γ)(log Z)²` on a fraction γ of the tokens."""

    alpha: float = static()
    gamma: float = static()

    stochastic: ClassVar[bool] = True

    def batch_loss(self, params: Params, tokens: Tokens, key: Key) -> Array:
        assert key is not None
        chosen = fraction_of(tokens.weighted_targets >= 0, self.gamma, key)
        others = tokens._replace(targets=jnp.where(chosen, -1, tokens.targets))
        return self._normalized_loss(params, tokens, chosen) - self._logit_sum(params, others)

    def _normalized_loss(self, params: Params, tokens: Tokens, chosen: Array) -> Array:
        """The whole loss of the chosen tokens, whose number has a static bound."""

        def token_loss(stats: fused.Statistics) -> Array:
            target_logit = stats.log_z + stats.log_prob
            return self.alpha / self.gamma * stats.log_z * stats.log_z - target_logit

        places = routing.where(chosen).order
        if not jax.export.is_symbolic_dim(chosen.size):
            places = places[: math.ceil(chosen.size * self.gamma * (1 + 1e-6)) + 1]  # For rounding.
        targets = routing.take(tokens.targets, places, fill=-1)
        softmax = self._softmax(params, routing.take(tokens.hidden, places), targets)
        shares = routing.take(tokens.shares, places)
        return fused.total_loss([softmax], shares, self._placement, token_loss)

    def _logit_sum(self, params: Params, tokens: Tokens) -> Array:
        """`Σ share · z_y` over the tokens that have a target."""
        block = self.block(params, tokens.hidden)
        vectors, biases = jax.tree.map(
            lambda table: gathered.take_rows(table, tokens.targets), (block.table, block.bias)
        )
        products, _ = gathered.products(tokens.hidden, vectors, vectors[:0])
        return weighted_losses(tokens.shares, block.logits(products, biases, None)).sum()
