"""The optimisers and the learning-rate schedules that a config can name.

Every optimiser accepts row-sparse gradients. A schedule gives the factor on the learning rate at a
step, counted from 0, of `horizon` steps.
"""

from typing import Any

import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike
from optax import GradientTransformation as Optimizer

from softmax_lab import optim
from softmax_lab.errors import require
from softmax_lab.variants import Registry


def sgd(rate: Any, *, momentum: float = 0.0) -> Optimizer:
    """Gradient descent. Without momentum it touches only the rows that a step uses."""
    _require_fractions(momentum=momentum)
    return optim.sgd(rate, momentum=momentum)


def adagrad(rate: Any, *, initial_accumulator_value: float = 0.1, eps: float = 1e-7) -> Optimizer:
    """Adagrad. It touches only the rows that a step uses."""
    _require_non_negative(initial_accumulator_value=initial_accumulator_value, eps=eps)
    return optim.adagrad(rate, initial_accumulator_value=initial_accumulator_value, eps=eps)


def adam(rate: Any, *, b1: float = 0.9, b2: float = 0.999, eps: float = 1e-8) -> Optimizer:
    """Adam. It touches every row of every table at each step."""
    _require_fractions(b1=b1, b2=b2, eps=eps)
    return _dense(optax.adam(rate, b1, b2, eps))


def adamw(
    rate: Any, *, b1: float = 0.9, b2: float = 0.999, eps: float = 1e-8, weight_decay: float = 0.01
) -> Optimizer:
    """Adam with decoupled weight decay on every parameter."""
    _require_fractions(b1=b1, b2=b2, eps=eps)
    _require_non_negative(weight_decay=weight_decay)
    return _dense(optax.adamw(rate, b1, b2, eps, weight_decay=weight_decay))


def lazy_adam(rate: Any, *, b1: float = 0.9, b2: float = 0.999, eps: float = 1e-8) -> Optimizer:
    """Adam on only the rows that a step uses."""
    _require_fractions(b1=b1, b2=b2, eps=eps)
    return optim.lazy_adam(rate, b1=b1, b2=b2, eps=eps)


OPTIMIZERS = Registry("optimizer", {f.__name__: f for f in (sgd, adagrad, adam, adamw, lazy_adam)})


def _dense(optimizer: Optimizer) -> Optimizer:
    def update(grads: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        return optimizer.update(optim.to_dense(grads), state, params)

    return Optimizer(optimizer.init, update)


def _require_fractions(**options: float) -> None:
    for name, value in options.items():
        require(0 <= value < 1, f"The optimizer's {name} must be from 0 to below 1, not {value}.")


def _require_non_negative(**options: float) -> None:
    for name, value in options.items():
        require(value >= 0, f"The optimizer's {name} must be at least 0, not {value}.")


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
