"""Where a transformer's tokens are, and which of them each one sees. All layers share this."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from softmax_lab.models.architecture import Architecture
from softmax_lab.models.cache import Cache, append
from softmax_lab.models.layers import Index, Positions, Stream

Visibility = dict[str, Any]
"""Those arguments of `attention.attend` that say what each query sees."""


class View(NamedTuple):
    """What the layers are told of the tokens: where they are, and what the padding hides."""

    positions: Positions
    visibility: Visibility


def enter(
    a: Architecture,
    params: Any,
    x: Stream,
    positions: Any = None,
    real: Any = None,
    lengths: Any = None,
    segments: Any = None,
    cache: Cache | None = None,
) -> tuple[Stream, View]:
    """The first layer's input, with any positions added, and the view.

    `params` are the position scheme's. `Transformer.__call__` describes the other arguments.
    """
    scheme = a.position_scheme
    visibility, real = _visibility(x.shape[1], real, lengths, segments, cache)
    index = key_index = _index(x.shape[1], positions, real, segments, cache)

    x = x.astype(jnp.promote_types(a.dtype, jnp.float32))
    x = x if real is None else jnp.where(real[..., None], x, 0)
    if scheme.add:
        n = jnp.full((1, 1), x.shape[1]) if real is None else real.sum(-1, keepdims=True)
        x = x + scheme.add(params, index, jnp.maximum(n, 1) if scheme.reads_length else None)

    if cache is not None:
        in_each_row = jnp.broadcast_to(index, x.shape[:2]).astype(jnp.int32)
        key_index = append(cache.positions, in_each_row, cache.filled[0])
    return x, View(Positions(index, params, key_index, real), visibility)


def _visibility(
    length: int, real: Any, lengths: Any, segments: Any, cache: Cache | None
) -> tuple[Visibility, Any]:
    """What self-attention may see, and which tokens are real, or None if all are."""
    if cache is not None:
        visibility = {"query_offset": cache.filled[0]}
        if cache.padding is not None:
            is_token = jnp.arange(cache.positions.shape[1]) >= cache.padding[:, None]
            visibility["mask"] = is_token[:, None, None]
        return visibility, None
    if lengths is not None:
        return {"key_lengths": lengths}, jnp.arange(length) < lengths[:, None]
    if segments is not None:
        return {"segment_ids": segments}, segments > 0
    return ({}, None) if real is None else ({"mask": real[:, None, None]}, real)


def _index(length: int, positions: Any, real: Any, segments: Any, cache: Cache | None) -> Index:
    """Each token's position. Padding takes 0: outside a learnt table, it would be NaN."""
    places = jnp.arange(length)[None]
    if positions is None and segments is not None:
        is_first = jnp.diff(segments, axis=1, prepend=segments[:, :1]) != 0
        positions = places - jax.lax.cummax(jnp.where(is_first, places, 0), axis=1)
    if real is not None:
        return jnp.where(real, jnp.cumsum(real, -1) - 1 if positions is None else positions, 0)
    if positions is not None:
        return jnp.asarray(positions)
    if cache is None:
        return places
    places += cache.filled[0]
    return places if cache.padding is None else jnp.maximum(places - cache.padding[:, None], 0)
