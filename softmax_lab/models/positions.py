"""How a transformer learns where each token is. Below, i is a position and n the length."""

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float, Integer

from softmax_lab.models.architecture import Architecture

Index = Integer[Array, "#batch length"]
WAVELENGTH = 10_000.0


def sinusoidal(i: Index, width: int) -> Float[Array, "#batch length width"]:
    """Sines, then cosines, at geometric frequencies (Vaswani et al., 2017)."""
    angles = _angles(i, (width + 1) // 2)
    return jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], -1)[..., :width]


def rotate(x: Float[Array, "batch length heads dim"], i: Index) -> Array:
    """Turns pairs of coordinates by angles in proportion to i, so q·k sees only distance (RoPE)."""
    angles = _angles(i, x.shape[-1] // 2)[..., None, :]
    sin, cos, (a, b) = jnp.sin(angles), jnp.cos(angles), jnp.split(x, 2, -1)
    return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], -1).astype(x.dtype)


def features(i: Index, n: Index) -> Float[Array, "#batch length 3"]:
    """[i = 1], i/n and (−1)^i: all that the hand-built transformers need."""
    ones = jnp.ones(jnp.broadcast_shapes(i.shape, n.shape), float)
    return jnp.stack([ones * (i == 1), ones * i / n, ones * (1 - 2 * (i % 2))], -1)


def waves(i: Index, n: Index, log_rates: Float[Array, " width"]) -> Array:
    """(i/n) e^t in half the coordinates and cos(iπ e^t) in the rest (Chiang and Cholak, 2022)."""
    phases = i[..., None] * jnp.exp(log_rates)
    is_ramp = jnp.arange(len(log_rates)) < len(log_rates) // 2
    return jnp.where(is_ramp, phases / n[..., None], jnp.cos(jnp.pi * phases))


class AddPositions(nn.Module):
    """Adds the architecture's kind of position vector. Rotary ones act in attention instead."""

    architecture: Architecture

    @nn.compact
    def __call__(self, x: Float[Array, "batch length width"], i: Index, n: Index) -> Array:
        width, normal = self.architecture.width, nn.initializers.normal(1.0)
        match self.architecture.positions:
            case "learnt":
                table = self.param("table", normal, (self.architecture.max_positions, width))
                return x + jnp.take(table, i, axis=0)  # NaN past the table's end.
            case "sinusoidal":
                return x + sinusoidal(i, width)
            case "first":
                return x + ((i[..., None] == 1) & (jnp.arange(width) == 0))
            case "parity":
                return x + waves(i, n, self.param("log_rates", normal, (width,)))
            case "features":
                return x + features(i, n) @ self.param("table", normal, (3, width))
        return x


def _angles(i: Index, count: int) -> Array:
    return i[..., None] * WAVELENGTH ** (-jnp.arange(count) / count)
