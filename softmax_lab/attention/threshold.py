"""The threshold τ of entmax, which makes the weights max(x − τ, 0)^(1 / (α − 1)) sum to one.

Here x = (α − 1) z, and each row's largest x is 0, so that τ ≥ −1. Newton's method solves
‖max(x − τ, 0)‖ = 1, in the norm of order 1 / (α − 1). That norm is convex in τ, so from below the
steps rise to the root and never pass it. Each step is one pass over the scores, with no sort.
"""

import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from softmax_lab.attention.visibility import MAX_POSITION, is_symbolic

THRESHOLD = "attention_threshold"
"""The name by which a checkpoint keeps τ, so that a backward pass does not search again."""
NEAR_SOFTMAX = 1.25
"""Below this α, τ nears −1 and the power grows, so τ + 1 is kept in its place, for its digits."""
GROUP = 16
"""Keys whose largest score stands for them all in the first search."""

Rows = Float[Array, "*rows keys"]
Threshold = Float[Array, "*rows 1"]


@functools.partial(jax.jit, static_argnames="alpha")
def find(x: Rows, alpha: float) -> Threshold:
    """τ for each row, in the form that `powers` takes."""
    # On a CPU, XLA sums a product 15 times as slowly if an axis of length 1 is among the rows.
    tau = jax.lax.platform_dependent(
        x.reshape(*(n for n in x.shape[:-1] if n != 1), x.shape[-1]),
        cpu=functools.partial(until_converged, alpha=alpha),
        default=functools.partial(in_fixed_steps, alpha=alpha),
    )
    return tau.reshape(*x.shape[:-1], 1)


def powers(x: Rows, tau: Threshold, alpha: float) -> tuple[Rows, Rows]:
    """p = max(x − τ, 0)^(1 / (α − 1)), and p^(2 − α) on its support."""
    order = 1 / (alpha - 1)
    if alpha < NEAR_SOFTMAX:
        log_gap = jnp.log1p(jnp.maximum(x - tau, -1))
        return jnp.exp(order * log_gap), jnp.exp((order - 1) * log_gap)
    gap = jnp.maximum(x - tau, 0)
    slopes = gap if order == 2 else power(gap, order - 1)
    return slopes * gap, slopes


def power(base: Rows, exponent: float) -> Rows:
    """base^exponent on the support and 0 off it. The usual exponents have faster forms."""
    safe = jnp.where(base == 0, 1, base)
    exponent = int(exponent) if exponent % 1 == 0 else exponent
    return jnp.where(base == 0, 0, jnp.sqrt(safe) if exponent == 0.5 else safe**exponent)


def until_converged(x: Rows, alpha: float) -> Threshold:
    """Steps until no row moves, from the τ of each group's largest score.

    Leaving keys out can only lower τ. Few keys are in the support, and most lead their group, so
    that bound is close, and two or three passes over all the scores finish the search.
    """
    keys = x.shape[-1]
    if is_symbolic(keys) or keys < GROUP**2:
        start = _lowest(x, alpha)
    else:
        groups = x[..., : keys - keys % GROUP].reshape(*x.shape[:-1], GROUP, keys // GROUP)
        start = until_converged(groups.max(-2), alpha)

    def step(state: tuple[Array, Array]) -> tuple[Array, Array]:
        tau, excess = _newton_step(x, state[0], alpha)
        return tau, (tau > state[0]) & (excess > 16 * jnp.finfo(x.dtype).eps)

    moving = jnp.ones_like(start, bool)
    return jax.lax.while_loop(lambda state: state[1].any(), step, (start, moving))[0]


def in_fixed_steps(x: Rows, alpha: float) -> Threshold:
    """Takes as many steps as any row can need, so that the host never waits for the device.

    On a convex function, a step that multiplies the slope by r multiplies the value by 1 − r at
    most. Both start below s = n^(α − 1), and the slope stays above 1. So after k steps the value
    is below s · (1 − s^(−1/k))^k, which must reach the type's precision.
    """
    keys: Any = x.shape[-1]
    s = (MAX_POSITION if is_symbolic(keys) else max(keys, 1)) ** (alpha - 1)
    eps = float(jnp.finfo(x.dtype).eps)
    steps = next(k for k in itertools.count(1) if s * (1 - s ** (-1 / k)) ** k < eps)
    return jax.lax.fori_loop(
        0, steps, lambda _, tau: _newton_step(x, tau, alpha)[0], _lowest(x, alpha), unroll=3
    )


def _lowest(x: Rows, alpha: float) -> Threshold:
    return jnp.full_like(x[..., :1], 0 if alpha < NEAR_SOFTMAX else -1)


def _newton_step(x: Rows, tau: Threshold, alpha: float) -> tuple[Threshold, Threshold]:
    """τ + (m − m^(2 − α)) / Σ p^(2 − α), where m = Σ p; and m − 1."""
    mass, slope = (terms.sum(-1, keepdims=True) for terms in powers(x, tau, alpha))
    rise = -mass * jnp.expm1((1 - alpha) * jnp.log(mass)) / slope
    return tau + jnp.where(mass > 1, rise, 0), mass - 1
