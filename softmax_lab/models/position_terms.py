"""A position scheme's changes to one layer's scores, as `attend`'s `score_mod` and `mask_mod`."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array

from softmax_lab.attention.positions import KeyInfo, Params
from softmax_lab.attention.visibility import HIDING_BIAS
from softmax_lab.errors import require
from softmax_lab.models.architecture import Architecture


def options(a: Architecture, params: Params, keys: KeyInfo, *, in_order: bool) -> dict[str, Any]:
    """The arguments of `attend`. If the positions are `in_order`, ALiBi can go by the row."""
    scheme = a.position_scheme
    steps = [scheme.score_mod(params, keys)] if scheme.score_mod else []
    masks = [scheme.mask_mod(params, keys)] if scheme.mask_mod else []
    if scheme.bias:
        bias = _bias_of_one_pair(a, params, keys)
        steps.append(lambda z, *pair: z + bias(*pair))
        masks.append(lambda *pair: ~(bias(*pair) <= HIDING_BIAS))
    if scheme.alibi_slopes is not None and not in_order:
        slopes = jnp.asarray(scheme.alibi_slopes)
        steps.append(lambda z, b, h, i, j: z - slopes[h] * jnp.abs(keys.distance(b, i, j)))

    def score_mod(z: Array, *pair: Array) -> Array:
        for step in steps:
            z = step(z, *pair)
        return z

    def mask_mod(*pair: Array) -> Array:
        return jnp.array([mask(*pair) for mask in masks]).all() if masks[1:] else masks[0](*pair)

    return {
        "score_mod": score_mod if steps else None,
        "mask_mod": mask_mod if masks else None,
        "alibi_slopes": scheme.alibi_slopes if in_order else None,
    }


def _bias_of_one_pair(a: Architecture, params: Params, keys: KeyInfo) -> Callable[..., Array]:
    def bias(b: Array, h: Array, i: Array, j: Array) -> Array:
        pair = (keys.positions[b, place].reshape(1, 1, 1) for place in (i, j))
        term = a.position_scheme.bias(params, *pair)  # type: ignore[misc]
        require(
            term.shape in ((1, 1, 1, 1), (1, 1, 1, a.heads)),
            f"The bias of positions={a.positions} must be [batch, queries, keys, heads], where "
            f"heads may be 1. For one query and one key it is {term.shape}.",
        )
        return term.ravel()[h if term.size > 1 else 0]

    return bias
