"""Checks token ids, and makes them int32 without the wrap-around that would hide a wrong one."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from softmax_lab.errors import InputError, require

_INT32 = np.iinfo(np.int32)


def narrow_ids(tree: Any) -> Any:
    """Clips each NumPy array of 64-bit integers in a pytree to the range of int32.

    JAX would keep their low bits, and so take 2³² + 1 for 1. Clipped, a huge id stays past the end
    of any vocabulary, and a negative one stays negative.

    >>> narrow_ids(np.array([2**32 + 1, 7, -(2**32) + 1])).tolist()
    [2147483647, 7, -2147483648]
    """

    def narrow(leaf: Any) -> Any:
        is_wide = isinstance(leaf, np.ndarray | np.generic) and leaf.dtype in (np.int64, np.uint64)
        if not is_wide:
            return leaf
        return np.clip(leaf, _INT32.min if leaf.dtype.kind == "i" else 0, _INT32.max).astype("i4")

    return jax.tree.map(narrow, tree)


def check_ids(ids: Any, name: str) -> Array:
    """`ids` as int32. One too large for that stays too large for any vocabulary."""
    ids = jnp.asarray(narrow_ids(ids))
    require(jnp.issubdtype(ids.dtype, jnp.integer), f"{name} must be integers, not {ids.dtype}.")
    if (limits := jnp.iinfo(ids.dtype)).max >= 2**31:
        ids = jnp.clip(ids, max(limits.min, -1), 2**31 - 1)
    return ids.astype(jnp.int32)


def clipped_ids(ids: Any, size: int) -> Array:
    """The ids as int32, with −1 for any negative one and `size` for any past the vocabulary."""
    return jnp.clip(check_ids(ids, "ids"), -1, size)


def checked_rows(ids: Any, size: int) -> Any:
    """A user's `[batch, length]` ids as int32. Other shapes, and ids past `size`, are refused."""
    try:
        ids = ids if isinstance(ids, jax.Array) else np.asarray(ids)
    except ValueError:
        raise InputError("The rows of ids differ in length. Pad them with -1.") from None
    require(
        ids.ndim == 2 and ids.size and ids.dtype.kind in "iu",
        f"ids must be whole numbers, [batch, length], and at least one; they are "
        f"{ids.dtype}{list(ids.shape)}. For one text, give model.encode(text)[None].",
    )
    if not isinstance(ids, jax.core.Tracer):
        with jax.ensure_compile_time_eval():  # The caller's `jit` may hold them as a constant.
            largest = int(ids.max())
        require(largest < size, f"Ids run up to {size - 1:,}, but one is {largest:,}.")
    return ids.astype(np.int32)
