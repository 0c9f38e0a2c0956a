"""The character CNN (Kim et al., 2015, https://arxiv.org/abs/1508.06615).

It makes a word's vector from its spelling, for the `cnn` head and for a model's input layer.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray, UInt8

from softmax_lab import chunks
from softmax_lab.heads.kernels import tiling
from softmax_lab.heads.kernels.sharding import varying_alike
from softmax_lab.heads.vocabulary import spelling

SYMBOL_DIM = 15
WIDTHS = range(1, 7)
FILTERS_PER_WIDTH = 25
FEATURES = FILTERS_PER_WIDTH * sum(WIDTHS)
GATE_OFFSET = -2.0  # The highway layer starts by mostly carrying its input through.


def init(key: PRNGKeyArray, dim: int, scale: float) -> dict[str, Any]:
    """Parameters whose vectors have `dim` entries, each of about the size `scale`."""
    keys = iter(jax.random.split(key, len(WIDTHS) + 4))

    def dense(inputs: int, outputs: int, gain: float = 1.0) -> dict[str, Array]:
        kernel = jax.random.normal(next(keys), (inputs, outputs)) * gain / math.sqrt(inputs)
        return {"kernel": kernel, "bias": jnp.zeros(outputs)}

    return {
        "symbols": 0.5 * jax.random.normal(next(keys), (spelling.SYMBOLS, SYMBOL_DIM)),
        **{f"width_{w}": dense(w * SYMBOL_DIM, w * FILTERS_PER_WIDTH) for w in WIDTHS},
        "transform": dense(FEATURES, FEATURES),
        "gate": dense(FEATURES, FEATURES),
        # No bias: under a softmax, a vector that all words share changes nothing.
        "projection": dense(FEATURES, dim, 2 * scale)["kernel"],
    }


def encode(
    params: dict[str, Any], spellings: UInt8[Array, "words length"]
) -> Float[Array, "words dim"]:
    """Convolutions, the maximum over time, tanh, one highway layer and a linear map.

    The highway layer is `t · relu(W x + b) + (1 − t) · x`, with the gate `t = σ(W_T x + b_T − 2)`.
    """

    def dense(name: str, x: Array) -> Array:
        return x @ params[name]["kernel"] + params[name]["bias"]

    count, length = spellings.shape
    begin = jnp.full((count, 1), spelling.BEGIN, jnp.uint8)
    pad = jnp.full((count, max(0, max(WIDTHS) - 1 - length)), spelling.PAD, jnp.uint8)
    symbols = params["symbols"][jnp.concatenate([begin, spellings, pad], axis=1).T]

    def pooled(width: int) -> Array:
        places = len(symbols) - width + 1
        windows = jnp.concatenate([symbols[i : i + places] for i in range(width)], axis=-1)
        layer = params[f"width_{width}"]
        return jnp.max(windows @ layer["kernel"], axis=0) + layer["bias"]

    # tanh rises, so taking it after the maximum gives the same for less.
    x = jnp.tanh(jnp.concatenate([pooled(width) for width in WIDTHS], axis=-1))
    gate = jax.nn.sigmoid(dense("gate", x) + GATE_OFFSET)
    return (gate * jax.nn.relu(dense("transform", x)) + (1 - gate) * x) @ params["projection"]


def vectors(
    params: dict[str, Any], spellings: UInt8[Array, "vocab length"], ids: Int[Array, " words"]
) -> Float[Array, "words dim"]:
    """`encode` of these words, a chunk at a time. The vector of an id past the end means nothing.

    The gradient encodes each chunk again, so that memory does not grow with the number of words.
    """
    # Inside `shard_map`, a device that skips a chunk must not keep the others waiting.
    params, ids = varying_alike((params, ids))
    projection = params["projection"]

    def in_chunks(platform: tiling.Platform) -> Array:
        @jax.checkpoint
        def encode_chunk(chunk: Array) -> Array:
            def encoded() -> Array:
                return encode(params, spellings.at[chunk].get(mode="clip"))

            if platform.static_loops:
                return encoded()
            skipped = jnp.zeros_like(projection, shape=(chunk.size, projection.shape[1]))
            return jax.lax.cond((chunk < len(spellings)).any(), encoded, lambda: skipped)

        return chunks.map_padded(encode_chunk, ids, platform.spelt_words, fill=len(spellings))

    return tiling.by_platform(in_chunks)
