"""The attention weights of a trained model, as `model.attention` returns them."""

import functools
import re
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict
from jaxtyping import Array, ArrayLike, Bool, Float

from softmax_lab.errors import require

Maps = Float[Array, "batch layers heads queries keys"]


def attention_maps(
    module: nn.Module,
    params: Any,
    *inputs: Any,
    is_query: Bool[ArrayLike, "batch queries"],
    **options: Any,
) -> Maps:
    """The weights that each layer's self-attention sows in `module(*inputs, **options)`.

    A position where `is_query` is false has a row of zeros.
    """
    structure: Any
    leaves, structure = jax.tree.flatten((inputs, options))
    arrays = {i: leaf for i, leaf in enumerate(leaves) if hasattr(leaf, "shape")}
    others = tuple(None if i in arrays else leaf for i, leaf in enumerate(leaves))
    maps = _sown_weights(module, structure, others, params, arrays)
    return jnp.where(jnp.asarray(is_query)[:, None, None, :, None], maps, 0)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _sown_weights(module: Any, structure: Any, others: Any, params: Any, arrays: Any) -> Array:
    inputs, options = structure.unflatten(arrays.get(i, leaf) for i, leaf in enumerate(others))
    _, sown = module.apply({"params": params}, *inputs, mutable="intermediates", **options)
    sown = flatten_dict(sown, sep="/")
    names = [name for name in sown if name.endswith("/attention/weights")]
    require(names, "This model has no attention maps: it is not built on our transformer.")
    names.sort(key=lambda name: list(map(int, re.findall(r"\d+", name))))
    return jnp.stack([sown[name][0] for name in names], axis=1)
