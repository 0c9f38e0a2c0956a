"""Estimates inner products from one bit a coordinate, as RaBitQ does.

A query is rounded to a few bits a coordinate. Its product with a vector of signs is then a sum of
Hamming distances, which a processor counts for 32 coordinates at a time.

Gao and Long, 2024: https://arxiv.org/abs/2405.12497.
"""

import functools

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, UInt32

QUERY_BITS = 3
QUERY_STEP = 0.586
"""The spacing of eight levels that rounds a standard normal variable with the least error."""


def encode(vector: Float[Array, " dim"]) -> tuple[UInt32[Array, " packs"], Float[Array, ""]]:
    """The signs of v, and the scale `‖v‖² / ‖v‖₁` for which `scale · sign(v) · v = v · v`."""
    return _pack(vector > 0), _ratio(jnp.sum(vector**2), jnp.abs(vector).sum())


def products(
    signs: UInt32[Array, "packs words"], queries: Float[Array, "tokens dim"]
) -> Float[Array, "tokens words"]:
    """About `sign(v) · query`, for each column of packed signs."""
    top, squares = 2**QUERY_BITS - 1, jnp.sum(queries**2, axis=1, keepdims=True)
    step = QUERY_STEP * jnp.sqrt(squares / queries.shape[1])
    levels = jnp.clip(jnp.floor(_ratio(queries, step)) + (top + 1) / 2, 0, top)
    # The rounded query is scale · (2 · level − top), which is scale · Σ_b 2^b · (±1 by bit b).
    scale = _ratio(squares, jnp.sum(queries * (2 * levels - top), axis=1, keepdims=True))
    bits = jnp.arange(QUERY_BITS, dtype=jnp.int32)[:, None, None]
    planes = _pack((levels.astype(jnp.int32) >> bits) & 1 == 1)
    distances = sum(_hamming(signs, plane) << b for b, plane in enumerate(planes))
    return scale * (top * queries.shape[1] - 2 * jnp.int32(distances).astype(queries.dtype))


def _hamming(
    signs: UInt32[Array, "packs words"], plane: UInt32[Array, "tokens packs"]
) -> UInt32[Array, "tokens words"]:
    """The number of bits in which each token differs from each word.

    The sum over packs is written out, because a CPU would not vectorise a reduction across words.
    """
    counts = (lax.population_count(signs[i] ^ plane[:, i, None]) for i in range(len(signs)))
    return functools.reduce(jnp.add, counts)


def _pack(bits: Bool[Array, "*batch dim"]) -> UInt32[Array, "*batch packs"]:
    *batch, dim = bits.shape
    bits = jnp.pad(bits, [(0, 0)] * len(batch) + [(0, -dim % 32)])
    groups = bits.reshape(*batch, -(-dim // 32), 32).astype(jnp.uint32)
    return jnp.sum(groups << jnp.arange(32, dtype=jnp.uint32), axis=-1, dtype=jnp.uint32)


def _ratio(above: Array, below: Array) -> Array:
    """`above / below`, which is 0 for a zero vector."""
    return above / jnp.where(below == 0, 1, below)
