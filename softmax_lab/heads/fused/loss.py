"""The fused loss's two entry points. Each takes the fastest schedule that fits.

| | `total_loss` | `statistics` |
|---|---|---|
| The logits are small | `all_logits` | `all_logits` |
| A float32 table and a tile fit | `token_tiles`, or `cache_tiles` on a CPU | `word_chunks` |
| Otherwise, or the table is split | `word_chunks` | `word_chunks` |

The row decides what is kept for the backward pass, so it is the same on every platform.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from softmax_lab.heads.fused import (
    all_logits,
    cache_tiles,
    devices,
    sizes,
    sums,
    token_tiles,
    word_chunks,
)
from softmax_lab.heads.fused.gradients import Objective
from softmax_lab.heads.fused.softmax import Softmax
from softmax_lab.heads.fused.sums import PerToken, Statistics, Sums
from softmax_lab.heads.kernels import tiling
from softmax_lab.heads.kernels.blocks import LogitBlock
from softmax_lab.heads.kernels.sharding import Placement, varying_alike
from softmax_lab.heads.tokens import weighted_losses

TokenLoss = Callable[..., PerToken]
"""`(statistics, **options) -> loss`, token by token."""


def cross_entropy(
    stats: Statistics,
    *,
    z_loss: float | Array | None = None,
    label_smoothing: float | Array | None = None,
) -> PerToken:
    """`−(1 − ε) log p(y) − ε mean_w log p(w) + z_loss · (log Z)²`, with ε the label smoothing."""
    loss = -stats.log_prob
    if label_smoothing is not None:
        loss = (1 - label_smoothing) * loss - label_smoothing * stats.mean_log_prob
    return loss if z_loss is None else loss + z_loss * stats.log_z**2


def statistics(softmax: Softmax, placement: Placement) -> Statistics:
    """What the softmax says of each token: 0 where the target is negative."""

    def on_device(softmaxes: list[Softmax], *_: None) -> Statistics:
        return _statistics(softmaxes[0], _sums(softmaxes[0]), _shift(softmaxes[0]))

    return devices.on_each_device(on_device, [softmax], None, None, placement)


def total_loss(
    softmaxes: Sequence[Softmax],
    weights: PerToken,
    placement: Placement,
    token_loss: TokenLoss = cross_entropy,
    **options: float | Array | None,
) -> Float[Array, ""]:
    """`Σ weight · token_loss(statistics, **options)` over the softmaxes and their live tokens."""

    def on_device(softmaxes: list[Softmax], weights: Array, options: Any) -> Any:
        scalars = [(_shift(softmax), options) for softmax in softmaxes]
        is_small = all(map(sizes.suits_all_logits, softmaxes))
        if is_small or not all(map(sizes.suits_token_tiles, softmaxes)):
            jobs = zip(softmaxes, scalars, strict=True)
            return sum(_total(token_loss, own, _sums(own), weights, rest) for own, rest in jobs)
        return _in_one_go(token_loss, *varying_alike((softmaxes, weights, scalars)))

    options = jax.tree.map(lambda value: jnp.asarray(value, weights.dtype), options)
    return devices.on_each_device(on_device, softmaxes, weights, options, placement, summed=True)


def _sums(softmax: Softmax) -> Sums:
    if sizes.suits_all_logits(softmax):
        return all_logits.sums(varying_alike(softmax))
    return _in_two_passes(varying_alike(softmax))


def _shift(softmax: Softmax) -> Array | None:
    """By how much centring has lowered the logits. Only log Z needs it back."""
    shift, temperature = softmax.blocks[0].bias_shift, softmax.blocks[0].temperature
    return shift if shift is None or temperature is None else shift / temperature


def _statistics(softmax: Softmax, found: Sums, shift: Array | None) -> Statistics:
    return sums.statistics(found, softmax.targets >= 0, 0.0 if shift is None else shift)


def _total(
    token_loss: TokenLoss, softmax: Softmax, found: Sums, weights: Array, scalars: Any
) -> Array:
    shift, options = scalars
    return weighted_losses(weights, token_loss(_statistics(softmax, found, shift), **options)).sum()


def _as_cotangent(softmax: Softmax, grads: Sequence[LogitBlock]) -> Softmax:
    """These gradients in the softmax's structure, with None for whatever has none."""
    blocks = [grad._replace(bias_shift=None) for grad in grads]
    return jax.tree.map(lambda _: None, softmax).replace(blocks=blocks)


# The loss and its gradients in the forward pass. The backward pass only scales them.


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _in_one_go(token_loss: TokenLoss, softmaxes: list[Softmax], weights: Any, scalars: Any) -> Any:
    """Where no gradient is asked for, JAX removes that work from the program."""
    # JAX traces the forward rule with the mesh set like this, so the two can share one trace.
    with jax.sharding.use_abstract_mesh(jax.sharding.get_abstract_mesh()):
        return _one_go_forward(token_loss, softmaxes, weights, scalars)[0]


@functools.partial(jax.jit, static_argnums=0)
def _one_go_forward(
    token_loss: TokenLoss, softmaxes: list[Softmax], weights: Array, scalars: Any
) -> Any:
    objectives = [Objective(functools.partial(_total, token_loss), weights, own) for own in scalars]

    def on_platform(platform: tiling.Platform) -> Any:
        if platform.static_loops:
            return token_tiles.run(softmaxes, objectives, platform)
        return [cache_tiles.run(*job, platform) for job in zip(softmaxes, objectives, strict=True)]

    totals, by_blocks = zip(*tiling.by_platform(on_platform), strict=True)
    losses, by_weights, by_scalars = zip(*totals, strict=True)
    grads = list(map(_as_cotangent, softmaxes, by_blocks)), sum(by_weights), list(by_scalars)
    primals = [_as_cotangent(softmax, softmax.blocks) for softmax in softmaxes], weights, scalars
    return sum(losses), (grads, jax.tree.map(lambda primal: jnp.zeros((), primal.dtype), primals))


def _one_go_backward(token_loss: TokenLoss, residuals: Any, cotangent: Array) -> Any:
    return jax.tree.map(lambda grad, like: (cotangent * grad).astype(like.dtype), *residuals)


_in_one_go.defvjp(_one_go_forward, _one_go_backward)


# The sums in the forward pass, and their gradients in the backward pass.


@jax.custom_vjp
def _in_two_passes(softmax: Softmax) -> Sums:
    return softmax.completed(word_chunks.sums(softmax), word_chunks.sums)


def _two_passes_forward(softmax: Softmax) -> Any:
    found = _in_two_passes.fun(softmax)
    return found, (softmax, found)


def _two_passes_backward(residuals: Any, cotangents: Sums) -> Any:
    softmax, found = residuals
    cotangents = cotangents._replace(argmax=None)
    if softmax.axes:  # The sums crossed devices by `psum`, so their cotangents take its transpose.
        own, _ = varying_alike((cotangents, softmax))
        (cotangents,) = jax.vjp(lambda parts: lax.psum(parts, softmax.axes), own)[1](cotangents)
    grads = _as_cotangent(softmax, word_chunks.gradients_of(softmax, found, cotangents))
    like = _as_cotangent(softmax, softmax.blocks)
    return (jax.tree.map(lambda grad, primal: grad.astype(primal.dtype), grads, like),)


_in_two_passes.defvjp(_two_passes_forward, _two_passes_backward)
