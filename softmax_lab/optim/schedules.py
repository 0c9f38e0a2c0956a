"""Learning-rate schedules: the factor on the rate at a step, counted from 0, of `horizon` steps."""

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from softmax_lab.errors import require
from softmax_lab.variants import Registry


def constant(step: ArrayLike, horizon: int, *, warmup: float = 0.0) -> Array:
    """Holds the rate, after a linear rise over the fraction `warmup` of the steps."""
    require(0 <= warmup < 1, f"warmup is a fraction of the steps, from 0 to below 1, not {warmup}.")
    return jnp.minimum(1.0, (jnp.asarray(step) + 1) / max(1.0, warmup * horizon))


def cosine(step: ArrayLike, horizon: int, *, warmup: float = 0.05, floor: float = 0.0) -> Array:
    """Warms up, then falls along half a cosine to `floor` times the rate."""
    require(0 <= floor <= 1, f"floor is a fraction of the learning rate, not {floor}.")
    rise, start = constant(step, horizon, warmup=warmup), warmup * horizon
    progress = jnp.clip((jnp.asarray(step) - start) / (horizon - start), 0, 1)
    return rise * (floor + (1 - floor) * (1 + jnp.cos(jnp.pi * progress)) / 2)


def step_decay(
    step: ArrayLike, horizon: int, *, factor: float = 0.5, periods: int = 13, hold: int = 4
) -> Array:
    """Holds the rate for `hold` of `periods` equal periods, then scales it by `factor` in each.

    The defaults are those of the small LSTM of Zaremba et al. (2014), with an epoch as a period.
    """
    require(0 < factor <= 1, f"step_decay's factor must be above 0 and at most 1, not {factor}.")
    require(
        1 <= hold <= periods <= 10_000,
        f"step_decay needs 1 <= hold <= periods <= 10000, not hold={hold} and periods={periods}.",
    )
    starts = jnp.array([-(-period * horizon // periods) for period in range(hold, periods)], int)
    return jnp.float32(factor) ** jnp.sum(starts <= jnp.asarray(step))


SCHEDULES: Registry[Array] = Registry(
    "schedule", {"constant": constant, "cosine": cosine, "step_decay": step_decay}
)
