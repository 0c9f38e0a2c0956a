"""Normalisers: `(scores, where=) -> weights`, along the last axis.

A key is hidden if it is outside `where` or its score is −∞. It then gets weight 0, and its score
changes nothing. A row with no key is all zeros, with finite gradients.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, ArrayLike, Bool, Float

from softmax_lab.attention import threshold
from softmax_lab.attention.scalings import PerHead, per_head
from softmax_lab.attention.visibility import capped
from softmax_lab.errors import require
from softmax_lab.variants import Registry

Scores = Float[ArrayLike, "*rows keys"]
Weights = Float[Array, "*rows keys"]
Where = Bool[ArrayLike, "..."] | None

Normalizer = TypeVar("Normalizer", bound=Callable[..., Any])


def needs_causality(normalizer: Normalizer) -> Normalizer:
    """Marks a normaliser as meaningful only under causality. `attend` refuses it otherwise."""
    normalizer.needs_causality = True  # type: ignore[attr-defined]
    return normalizer


def softmax(scores: Scores, *, where: Where = None) -> Weights:
    """e^z / Σ e^z.

    >>> softmax(jnp.array([1e8, 1e8, jnp.nan]), where=jnp.array([True, True, False])).tolist()
    [0.5, 0.5, 0.0]
    """
    return _softmax(_hide(scores, where))


def soft_cap(scores: Scores, *, where: Where = None, cap: float = 50.0) -> Weights:
    """softmax(cap · tanh(z / cap)), which bounds the scores smoothly (Gemma 2).

    Gemma Team, 2024: https://arxiv.org/abs/2408.00118.
    """
    return _softmax(capped(_hide(scores, where), cap))


def sink(scores: Scores, *, where: Where = None, logit: PerHead = 0.0) -> Weights:
    """e^z / (e^logit + Σ e^z), so that a query can attend to nothing; 0 is "softmax off by one".

    With one logit for each head, `scores` is `[..., heads, queries, keys]`.
    Xiao et al., 2024, equation 2, has the logit 0: https://arxiv.org/abs/2309.17453.

    >>> sink(jnp.zeros(3)).tolist()
    [0.25, 0.25, 0.25]
    """
    scores = _hide(scores, where)
    return softmax_with_sink(scores, per_head(logit, scores, axis=-3, name="sink's logit"))


def sparsemax(scores: Scores, *, where: Where = None) -> Weights:
    """max(z − τ, 0), with τ making the sum one (Martins and Astudillo, 2016).

    It is the projection of z onto the simplex: https://arxiv.org/abs/1602.02068.

    >>> sparsemax(jnp.array([-2.0, 0.0, 0.5])).tolist()
    [0.0, 0.25, 0.75]
    """
    return entmax(scores, where=where, alpha=2.0)


def entmax(scores: Scores, *, where: Where = None, alpha: float = 1.5) -> Weights:
    """max((α − 1) z − τ, 0)^(1 / (α − 1)), from softmax at α = 1 to sparsemax at α = 2.

    Peters, Niculae and Martins, 2019: https://arxiv.org/abs/1905.05702.

    >>> [round(p, 4) for p in entmax(jnp.array([-2.0, 0.0, 0.5])).tolist()]
    [0.0, 0.326, 0.674]
    """
    require(1 <= alpha <= 2, f"entmax's alpha must be between 1 and 2, not {alpha}.")
    if alpha == 1:
        return softmax(scores, where=where)
    z, alpha = _below_maximum(_hide(scores, where)), float(alpha)
    tau = threshold.find((alpha - 1) * jax.lax.stop_gradient(z), alpha)
    return _entmax(z, checkpoint_name(tau, threshold.THRESHOLD), alpha)


def sigmoid(scores: Scores, *, where: Where = None) -> Weights:
    """σ(z − ln n), for each key alone: the weights need not sum to one.

    Ramapuram et al., 2025: https://arxiv.org/abs/2409.04431.
    """
    z = _hide(scores, where)
    n = jnp.maximum(jnp.sum(z != -jnp.inf, -1, keepdims=True), 1)
    return jax.nn.sigmoid(z - jnp.log(n.astype(z.dtype)))


def adaptive_temperature(scores: Scores, *, where: Where = None) -> Weights:
    """softmax(t · z), where t ≥ 1 sharpens rows of high entropy (Veličković et al., 2024).

    The polynomial is their fit to the entropy H of softmax(z): https://arxiv.org/abs/2410.01104.
    """
    z = _below_maximum(_hide(scores, where))
    h = entropy(_softmax(z))[..., None]
    fit = -0.037 * h**4 + 0.481 * h**3 - 2.3 * h**2 + 4.917 * h - 1.791
    t = jnp.where(h > 0.5, jnp.maximum(fit, 1), 1)
    visible = z != -jnp.inf  # A product with −∞ would make t's gradient NaN.
    return softmax(t * jnp.where(visible, z, 0), where=visible)


def softpick(scores: Scores, *, where: Where = None) -> Weights:
    """max(e^z − 1, 0) / Σ |e^z − 1|: a negative score gets no weight (Zuhri et al., 2025).

    See https://arxiv.org/abs/2504.20966. A row of zeros gets no weight.

    >>> [round(p, 4) for p in softpick(jnp.log(jnp.array([0.5, 1.0, 2.5]))).tolist()]
    [0.0, 0.0, 0.75]
    """
    z = _hide(scores, where)
    z = jnp.where(z == -jnp.inf, 0, z)  # A score of 0 adds nothing to either side.
    # |e^z − 1| = e^max(z, 0) · (1 − e^−|z|), which neither overflows nor cancels.
    sizes = jnp.exp(_below_maximum(jnp.maximum(z, 0))) * -jnp.expm1(-jnp.abs(z))
    return jnp.where(z <= 0, 0, 1) * _sum_to_one(_over_maximum(sizes))


@needs_causality
def stick_breaking(scores: Scores, *, where: Where = None) -> Weights:
    """σ(z_j) · Π (1 − σ(z_l)) over later keys l: each key takes a fraction of what they leave.

    Tan et al., 2025: https://arxiv.org/abs/2410.17980.

    >>> stick_breaking(jnp.zeros(3)).round(6).tolist()
    [0.125, 0.25, 0.5]
    """
    z = _hide(scores, where)
    of_next = jnp.concat([jax.nn.softplus(z)[..., 1:], jnp.zeros_like(z[..., :1])], axis=-1)
    return jax.nn.sigmoid(z) * jnp.exp(-jax.lax.cumsum(of_next, z.ndim - 1, reverse=True))


def entropy(weights: Scores) -> Float[Array, "*rows"]:
    """−Σ p ln p in nats, for each row brought to sum one; so it is at most ln n.

    >>> round(float(entropy(jnp.array([0.1, 0.1, 0.0]))), 4)
    0.6931
    """
    p = _sum_to_one(_over_maximum(_hide(weights, None)))
    return -jnp.sum(p * jnp.log(jnp.where(p > 0, p, 1)), -1)


def softmax_with_sink(z: Weights, logit: Array) -> Weights:
    """`sink`, for a logit that broadcasts against the rows."""
    logit = finite(logit)
    top = jax.lax.stop_gradient(jnp.maximum(z.max(-1, keepdims=True), logit))
    exponentials = jnp.exp(z - top)
    return exponentials / (jnp.exp(logit - top) + exponentials.sum(-1, keepdims=True))


def finite(logit: Array) -> Array:
    """±∞ as the type's largest numbers, whose difference from themselves is 0."""
    return jnp.clip(logit, jnp.finfo(logit.dtype).min, jnp.finfo(logit.dtype).max)


def _hide(scores: ArrayLike, where: Where) -> Array:
    """The scores in at least float32, and −∞ outside `where`."""
    scores = jnp.asarray(scores, jnp.promote_types(jnp.result_type(scores), jnp.float32))
    return scores if where is None else jnp.where(where, scores, -jnp.inf)


def _below_maximum(scores: Array) -> Array:
    maximum = jax.lax.stop_gradient(scores).max(-1, keepdims=True)
    return scores - jnp.where(maximum == -jnp.inf, 0, maximum)


def _over_maximum(weights: Array) -> Array:
    """Rescales a row, so that the reciprocal of its sum and that one's gradient stay in range."""
    maximum = jax.lax.stop_gradient(weights).max(-1, keepdims=True)
    return weights * (1 / jnp.clip(maximum, 2.0**-100, 2.0**100))


def _sum_to_one(weights: Array) -> Array:
    total = weights.sum(-1, keepdims=True)
    return weights * (1 / jnp.where(total > 0, total, 1))


@jax.custom_jvp
def _softmax(scores: Array) -> Array:
    return _sum_to_one(jnp.exp(_below_maximum(scores)))


@_softmax.defjvp
def _softmax_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """The Jacobian is diag(p) − p pᵀ."""
    p = _softmax(primals[0])
    return p, p * (tangents[0] - jnp.sum(p * tangents[0], -1, keepdims=True))


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def _entmax(z: Array, tau: Array, alpha: float) -> Array:
    return _sum_to_one(threshold.powers((alpha - 1) * z, tau, alpha)[0])


@_entmax.defjvp
def _entmax_jvp(
    alpha: float, primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    """The Jacobian is diag(r) − r rᵀ / Σ r, with r = p^(2 − α) on the support. τ follows z."""
    p = _entmax(*primals, alpha)
    r = threshold.power(p, 2 - alpha)
    return p, r * (tangents[0] - jnp.sum(_sum_to_one(r) * tangents[0], -1, keepdims=True))


SHIFT_INVARIANT = (softmax, sparsemax, entmax, adaptive_temperature)
"""Adding one number to a whole row does not change their weights."""
BUILT_IN = (*SHIFT_INVARIANT, soft_cap, sink, sigmoid, softpick, stick_breaking)

NORMALIZERS: Registry[Array] = Registry(
    "normalizer",
    {
        "softmax": softmax,
        "soft_cap": soft_cap,
        "sink": sink,
        "sparsemax": sparsemax,
        "entmax": entmax,
        "sigmoid": sigmoid,
        "adaptive_temperature": adaptive_temperature,
        "softpick": softpick,
        "stick_breaking": stick_breaking,
    },
    context=("where",),
)
