"""Rotary positions, and ways to stretch them over a longer context than that of training.

A stretch is `(frequencies, base) -> frequencies`. Each divides some of them by its `factor`.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Integer

from softmax_lab.errors import require
from softmax_lab.variants import Registry

Frequencies = Float[np.ndarray, " pairs"]
"""Radians for each step in position, fastest first."""


def geometric(count: int, base: float) -> Frequencies:
    """θ_m = base^(−m / count)."""
    return base ** (-np.arange(count) / count)


def rotate(
    x: Float[ArrayLike, "batch length heads dim"],
    positions: Integer[ArrayLike, "#batch length"],
    frequencies: Frequencies,
    *,
    interleaved: bool = False,
) -> Float[Array, "batch length heads dim"]:
    """Turns pair m of the coordinates by the angle position · θ_m, so q·k sees only distance.

    Su et al., 2021, equation 34 (https://arxiv.org/abs/2104.09864). Pair m is the coordinates m
    and m + dim / 2 or, if `interleaved`, 2m and 2m + 1.
    """
    x = jnp.asarray(x)
    angles = jnp.asarray(positions)[..., None, None] * jnp.asarray(frequencies)
    waves = jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], -1)
    sin, cos = jnp.split(jax.lax.platform_dependent(waves, cpu=_stored, default=lambda w: w), 2, -1)
    a, b = (x[..., ::2], x[..., 1::2]) if interleaved else jnp.split(x, 2, -1)
    turned = [a * cos - b * sin, a * sin + b * cos]
    joined = jnp.stack(turned, -1).reshape(x.shape) if interleaved else jnp.concatenate(turned, -1)
    return joined.astype(x.dtype)


def _stored(table: Array) -> Array:
    """The same table. XLA fuses nothing into a product, so no head computes its sines again."""
    return jnp.matmul(table, jnp.eye(table.shape[-1], dtype=table.dtype), precision="highest")


def none(frequencies: Frequencies, base: float) -> Frequencies:
    """Leaves the frequencies as they are."""
    return frequencies


def linear(frequencies: Frequencies, base: float, *, factor: float = 4.0) -> Frequencies:
    """Divides every frequency by `factor`: position interpolation (Chen et al., 2023)."""
    return _slowed(frequencies, 1.0, factor)


def llama3(
    frequencies: Frequencies,
    base: float,
    *,
    factor: float = 8.0,
    train_length: int = 8192,
    slow: float = 1.0,
    fast: float = 4.0,
) -> Frequencies:
    """Scales only the frequencies that complete few turns in `train_length` (Llama 3.1).

    Between `slow` and `fast` turns, the share that is slowed falls linearly in the turns.
    """
    _check_band(train_length, slow, fast)
    turns = train_length * frequencies / (2 * math.pi)
    return _slowed(frequencies, (fast - turns) / (fast - slow), factor)


def yarn(
    frequencies: Frequencies,
    base: float,
    *,
    factor: float = 4.0,
    train_length: int = 512,
    slow: float = 1.0,
    fast: float = 32.0,
) -> Frequencies:
    """YaRN's angles (Peng et al., 2023). Its temperature is the scaling of the same name.

    As in the checkpoints that use it, the share that is slowed rises linearly in the pair's index,
    from the last pair with `fast` turns in `train_length` to the first with `slow` turns.
    """
    _check_band(train_length, slow, fast)
    pairs = len(frequencies)

    def pair_with(turns: float) -> float:
        return pairs * (math.log(train_length / (2 * math.pi)) - math.log(turns)) / math.log(base)

    first = max(math.floor(pair_with(fast)), 0)
    last = min(math.ceil(pair_with(slow)), 2 * pairs - 1)
    return _slowed(frequencies, (np.arange(pairs) - first) / (last - first or 1), factor)


def _slowed(frequencies: Frequencies, share: float | np.ndarray, factor: float) -> Frequencies:
    """(1 − s) θ + s θ / factor, where s is the share, held within [0, 1]."""
    require(factor >= 1, f"A stretch's factor must be at least 1, not {factor}.")
    share = np.clip(share, 0, 1)
    return (1 - share) * frequencies + share * frequencies / factor


def _check_band(train_length: int, slow: float, fast: float) -> None:
    require(1 <= train_length < 2**31, "A stretch's train_length must be from 1 to below 2**31.")
    require(0 < slow < fast, f"A stretch needs 0 < slow < fast, not slow={slow} and fast={fast}.")


STRETCHES: Registry[Frequencies] = Registry(
    "stretch", {"none": none, "linear": linear, "llama3": llama3, "yarn": yarn}
)
