"""Checks the numeric options of the exact loss and of sampling, which may be numbers or traced.

Each check gives None for a number that changes nothing, so that no work is compiled for it.
"""

import math
import numbers
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from softmax_lab.errors import InputError, require

Option = float | Array | None


def check_soft_cap(value: Any, name: str = "soft_cap") -> Option:
    """A cap is above 0. None and ∞ are no cap."""
    value = math.inf if value is None else value
    return _check(name, value, math.inf, lambda x: x > 0, "above 0, or None for no cap")


def check_temperature(value: Any) -> Option:
    """A temperature is above 0."""
    return _check("temperature", value, 1.0, lambda x: 0 < x < math.inf, "above 0 and finite")


def check_z_loss(value: Any) -> Option:
    """The factor of (log Z)² is at least 0."""
    return _check("z_loss", value, 0.0, lambda x: 0 <= x < math.inf, "at least 0 and finite")


def check_label_smoothing(value: Any) -> Option:
    """The smoothing is a share."""
    return _check("label_smoothing", value, 0.0, lambda x: 0 <= x <= 1, "from 0 to 1")


def check_beta(value: Any) -> Option:
    """The teacher's share of a mixture lies strictly between 0 and 1."""
    bounds = "above 0 and below 1 (linear_kl gives the limits)"
    return _check("beta", value, math.nan, lambda x: 0 < x < 1, bounds)


def check_max_memory(value: Any) -> int | None:
    """A budget is a static number of bytes, such as `300_000_000` or `3e8`."""
    if value is None:
        return None
    require(
        isinstance(value, numbers.Real)
        and not isinstance(value, bool)
        and 0 <= float(value) < math.inf,
        f"max_memory must be None or a number of bytes (static under jit), not {value!r}.",
    )
    return int(value)


def check_sampling_temperature(values: Any) -> Any:
    """A temperature to sample at, or one for each row, is at least 0. It is never None."""
    return _check_each("temperature", values, lambda x: x >= 0, "at least 0")


def check_top_p(values: Any) -> Any:
    """The mass of the nucleus, or of each row's, is a share above 0."""
    if values is None:
        return None
    values = _check_each("top_p", values, lambda x: (x > 0) & (x <= 1), "above 0 and at most 1")
    return None if isinstance(values, np.ndarray) and not values.ndim and values == 1 else values


def check_top_k(value: Any, vocab_size: int) -> int | None:
    """The number of words to sample among is at least 1. All of them, or more, is no limit."""
    if value is None:
        return None
    require(
        isinstance(value, numbers.Integral) and not isinstance(value, bool) and int(value) >= 1,
        f"top_k must be None or a whole number of at least 1 (static under jit), not {value}.",
    )
    return int(value) if value < vocab_size else None


def _check_each(name: str, values: Any, allowed: Callable[[Any], Any], bounds: str) -> Any:
    """The values as a NumPy array, unless they are traced or lie on several hosts."""
    leaves = jax.tree.leaves(values)
    if any(isinstance(x, jax.core.Tracer) or not _is_on_this_host(x) for x in leaves):
        return values
    known = np.asarray(leaves[0] if hasattr(values, "__jax_array__") else values)
    require(jnp.issubdtype(known.dtype, jnp.number), f"{name} must be numbers, not {values!r}.")
    known = known.astype(np.float64)
    if not np.all(allowed(known)):
        raise InputError(f"{name} must be {bounds}, not {known[~allowed(known)][0]}.")
    return known


def _is_on_this_host(values: Any) -> bool:
    return getattr(values, "is_fully_addressable", True)


def _check(
    name: str, value: Any, neutral: float, allowed: Callable[[float], bool], bounds: str
) -> Option:
    is_number = isinstance(value, numbers.Real)
    require(
        is_number or getattr(value, "shape", None) == (),
        f"{name} must be one number, not {getattr(value, 'shape', value)!r}.",
    )
    value = float(value) if is_number else jnp.asarray(value)
    if not isinstance(value, jax.core.Tracer):
        require(allowed(float(value)), f"{name} must be {bounds}, not {value}.")
    return None if is_number and value == neutral else value
