"""Normalisers: `(scores, where=) -> weights`, along the last axis.

A key outside `where` gets weight 0. A row with no key is all zeros, with finite gradients.
"""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float

from softmax_lab.attention.scalings import PerHead, per_head
from softmax_lab.errors import require
from softmax_lab.variants import Registry

Scores = Float[ArrayLike, "*rows keys"]
Weights = Float[Array, "*rows keys"]
Where = Bool[ArrayLike, "..."] | None


def softmax(scores: Scores, *, where: Where = None) -> Weights:
    """e^z / Σ e^z."""
    return _softmax(_hide(scores, where))


def soft_cap(scores: Scores, *, where: Where = None, cap: float = 50.0) -> Weights:
    """softmax(cap · tanh(z / cap)), which bounds the scores smoothly (Gemma 2)."""
    require(cap > 0, f"soft_cap's cap must be positive, not {cap}.")
    return softmax(cap * jnp.tanh(_hide(scores, None) / cap), where=where)


def sink(scores: Scores, *, where: Where = None, logit: PerHead = 0.0) -> Weights:
    """e^z / (e^logit + Σ e^z), so that a query can attend to nothing; 0 is "softmax off by one".

    With one logit for each head, `scores` is `[..., heads, queries, keys]`.
    """
    scores = _hide(scores, where)
    logit = per_head(logit, scores, axis=-3, name="sink's logit")
    shift = jax.lax.stop_gradient(jnp.maximum(scores.max(-1, keepdims=True), logit))
    exponentials = jnp.exp(scores - shift)
    return exponentials / (jnp.exp(logit - shift) + exponentials.sum(-1, keepdims=True))


def sparsemax(scores: Scores, *, where: Where = None) -> Weights:
    """max(z − τ, 0), with τ making the sum one (Martins and Astudillo, 2016).

    >>> sparsemax(jnp.array([-2.0, 0.0, 0.5])).tolist()
    [0.0, 0.25, 0.75]
    """
    return entmax(scores, where=where, alpha=2.0)


def entmax(scores: Scores, *, where: Where = None, alpha: float = 1.5) -> Weights:
    """max((α − 1) z − τ, 0)^(1 / (α − 1)), from softmax at α = 1 to sparsemax at α = 2.

    After Peters, Niculae and Martins (2019).
    """
    require(1 <= alpha <= 2, f"entmax's alpha must be between 1 and 2, not {alpha}.")
    return softmax(scores, where=where) if alpha == 1 else _entmax(_hide(scores, where), alpha)


def sigmoid(scores: Scores, *, where: Where = None) -> Weights:
    """σ(z − ln n), for each key alone: the weights need not sum to one."""
    scores = _hide(scores, where)
    seen = jnp.broadcast_to(True if where is None else where, scores.shape)
    visible = jnp.maximum(seen.sum(-1, keepdims=True), 1)
    return jax.nn.sigmoid(scores - jnp.log(visible.astype(scores.dtype)))


def adaptive_temperature(scores: Scores, *, where: Where = None) -> Weights:
    """softmax(t · z), where t ≥ 1 sharpens rows of high entropy (Veličković et al., 2024)."""
    h = entropy(softmax(scores, where=where))[..., None]
    fit = -0.037 * h**4 + 0.481 * h**3 - 2.3 * h**2 + 4.917 * h - 1.791
    return softmax(jnp.where(h > 0.5, jnp.maximum(fit, 1), 1) * scores, where=where)


def entropy(weights: Scores) -> Float[Array, "*rows"]:
    """−Σ p ln p in nats, for each row brought to sum one; so it is at most ln n."""
    p = _sum_to_one(_hide(weights, None))
    return -jnp.sum(p * jnp.log(jnp.where(p > 0, p, 1)), -1)


def _hide(scores: ArrayLike, where: Where) -> Array:
    """The scores in at least float32, and −∞ outside `where`."""
    scores = jnp.asarray(scores, jnp.promote_types(jnp.result_type(scores), jnp.float32))
    return scores if where is None else jnp.where(where, scores, -jnp.inf)


def _below_maximum(scores: Array) -> Array:
    maximum = jax.lax.stop_gradient(scores).max(-1, keepdims=True)
    return scores - jnp.where(maximum == -jnp.inf, 0, maximum)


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


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
@functools.partial(jax.jit, static_argnums=1)
def _entmax(scores: Array, alpha: float) -> Array:
    """Finds τ by Newton's method on ‖max(x − τ, 0)‖ = 1, in the norm of order 1 / (α − 1).

    That norm is convex in τ, so from below the steps rise to the root and then stop. It takes a
    few passes over the scores, and no sort.
    """
    x, order = (alpha - 1) * _below_maximum(scores), 1 / (alpha - 1)

    def step(taus: tuple[Array, Array]) -> tuple[Array, Array]:
        tau = taus[1]
        gap = jnp.maximum(x - tau, 0)
        slopes = _power(gap, order - 1)
        mass, slope = jnp.sum(slopes * gap, -1, keepdims=True), slopes.sum(-1, keepdims=True)
        return tau, tau + jnp.where(mass > 1, (mass - mass ** (2 - alpha)) / slope, 0)

    start = jnp.full_like(x[..., :1], -1)
    _, tau = jax.lax.while_loop(lambda taus: jnp.any(taus[1] > taus[0]), step, (start - 1, start))
    return _sum_to_one(_power(jnp.maximum(x - tau, 0), order))


@_entmax.defjvp
def _entmax_jvp(alpha: float, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """The Jacobian is diag(r) − r rᵀ / Σ r, with r = p^(2 − α) on the support."""
    p = _entmax(primals[0], alpha)
    r = _power(p, 2 - alpha)
    return p, r * (tangents[0] - jnp.sum(_sum_to_one(r) * tangents[0], -1, keepdims=True))


def _power(base: Array, exponent: float) -> Array:
    """base^exponent on the support and 0 off it; whole exponents compile to products."""
    exponent = int(exponent) if exponent % 1 == 0 else exponent
    return jnp.where(base == 0, 0, jnp.where(base == 0, 1, base) ** exponent)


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
    },
    context=("where",),
)
