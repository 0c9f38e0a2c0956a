"""What is done to a head's parameters before a hook sees them."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from softmax_lab.errors import require


def check_shapes(head: Any, params: Mapping[str, Any]) -> None:
    """Refuses parameters that lack an array which `head.init` makes, or have another shape."""
    tables, structure = jax.tree.flatten(head)
    types = tuple(jax.ShapeDtypeStruct(jnp.shape(x), jnp.result_type(x)) for x in tables)
    for path, shape in _shapes(structure, types).items():
        value: Any = params
        for key in path:
            value = value.get(key) if isinstance(value, Mapping) else None
        name = "params" + "".join(f"[{key!r}]" for key in path)
        found = getattr(value, "shape", None)
        require(
            found == shape,
            f"{name} must have shape {shape}, not {found}. Were these parameters made for another "
            f"head than {head.spec}, over {head.vocab_size} words of dim {head.dim}?",
        )


@functools.lru_cache
def _shapes(structure: Any, tables: tuple[Any, ...]) -> dict[tuple[str, ...], tuple[int, ...]]:
    params = jax.eval_shape(lambda head: head.init(jax.random.key(0)), structure.unflatten(tables))
    leaves = jax.tree.leaves_with_path(params)
    return {tuple(entry.key for entry in path): leaf.shape for path, leaf in leaves}


def widened(params: Mapping[str, Any]) -> Mapping[str, Any]:
    """The parameters in at least float32.

    A parameter that is used twice gets the sum of two gradients, which nearly cancel for a
    confident token. Widening it once makes that sum come before the rounding.
    """

    def widen(leaf: Any) -> Any:
        is_narrow = getattr(leaf, "dtype", None) in (jnp.bfloat16, jnp.float16)
        return leaf.astype(jnp.float32) if is_narrow else leaf

    return jax.tree.map(widen, params)
