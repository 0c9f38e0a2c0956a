"""Sums over the keys that each query sees, in memory that grows with the length."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from softmax_lab.attention import strips
from softmax_lab.attention.visibility import Visibility


class Seen(NamedTuple):
    """What each query sees. Each array broadcasts to `[batch, heads, queries, 1]`.

    Attributes:
        n: The number of keys.
        flagged: Whether one of them is flagged.
        top_bias: Their largest bias, or 0 if there are none. None without a bias.
    """

    n: Array
    flagged: Array
    top_bias: Array | None


def survey(visibility: Visibility, flags: Bool[Array, "batch heads keys"]) -> Seen:
    """For each query, its n, and whether it sees a key that is flagged."""
    if strips.fits_whole(visibility.query_positions.shape[2], flags.shape[2]):
        return _pair_by_pair((), visibility, flags[..., None])
    if visibility.mask is None and visibility.bias is None and visibility.mask_mod is None:
        return _by_ranges(visibility, flags)
    return strips.map_strips(_pair_by_pair, (), visibility, flags[..., None])


def _pair_by_pair(_: tuple[()], visibility: Visibility, flags: Array) -> Seen:
    where = visibility.where()
    count = where.sum(-1, keepdims=True, dtype=jnp.int32)
    # As a product, this spares a pass over the pairs for each head.
    flagged = jnp.einsum("bhqk,bhkx->bhqx", where.astype(jnp.float32), flags.astype(jnp.float32))
    if visibility.bias is None:
        return Seen(count, flagged > 0, None)
    bias = jax.lax.stop_gradient(visibility.bias)
    top_bias = jnp.where(where, bias, -jnp.inf).max(-1, keepdims=True)
    return Seen(count, flagged > 0, jnp.where(count > 0, top_bias, 0))


def _by_ranges(visibility: Visibility, flags: Array) -> Seen:
    """With the keys in the order of their segments, each query sees one range of them."""
    batch, _, keys = flags.shape
    first, end = (
        jnp.broadcast_to(
            jnp.clip(default if bound is None else bound[:, 0, :, 0], 0, keys),
            (batch, visibility.query_positions.shape[2]),
        )
        for bound, default in ((visibility.first, 0), (visibility.end, keys))
    )
    bounds = jnp.concatenate([first, jnp.maximum(first, end)], -1)
    if visibility.query_segments is not None and visibility.key_segments is not None:
        of_keys = jnp.broadcast_to(visibility.key_segments[:, 0, 0], (batch, keys))
        of_queries = jnp.broadcast_to(visibility.query_segments[:, 0, :, 0], first.shape)
        bounds = _keys_before(jnp.tile(of_queries, 2), bounds, of_keys)
        flags = jnp.take_along_axis(flags, jnp.argsort(of_keys)[:, None], -1)
    flags_before = jnp.cumulative_sum(flags, axis=-1, dtype=jnp.int32, include_initial=True)

    def in_range(before: Array) -> Array:
        before_first, before_end = jnp.split(before, 2, -1)
        return (before_end - before_first)[..., None].astype(jnp.int32)

    flagged = in_range(jnp.take_along_axis(flags_before, bounds[:, None], -1)) > 0
    return Seen(in_range(bounds[:, None]), flagged, None)


def _keys_before(segments: Array, positions: Array, key_segments: Array) -> Array:
    """For each (segment, position), the number of keys that sort before it."""
    places = segments.shape[1]
    key_positions = jax.lax.broadcasted_iota(positions.dtype, key_segments.shape, 1)
    # The sort is stable, so a key at the very same place comes after it.
    order = jnp.lexsort(
        (jnp.hstack([positions, key_positions]), jnp.hstack([segments, key_segments]))
    )
    return jnp.take_along_axis(jnp.cumsum(order >= places, -1), jnp.argsort(order)[:, :places], -1)
