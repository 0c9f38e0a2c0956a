"""The optimisers that a config can name. Each accepts row-sparse gradients."""

from typing import Any

import optax
from optax import GradientTransformation as Optimizer

from softmax_lab.errors import require
from softmax_lab.optim import optimizers, rows
from softmax_lab.variants import Registry


def sgd(rate: Any, *, momentum: float = 0.0) -> Optimizer:
    """Gradient descent. Without momentum it touches only the rows that a step uses."""
    _require_fractions(momentum=momentum)
    return optimizers.sgd(rate, momentum=momentum)


def adagrad(rate: Any, *, initial_accumulator_value: float = 0.1, eps: float = 1e-7) -> Optimizer:
    """Adagrad. It touches only the rows that a step uses."""
    _require_non_negative(initial_accumulator_value=initial_accumulator_value, eps=eps)
    return optimizers.adagrad(rate, initial_accumulator_value=initial_accumulator_value, eps=eps)


def adam(rate: Any, *, b1: float = 0.9, b2: float = 0.999, eps: float = 1e-8) -> Optimizer:
    """Adam. It touches every row of every matrix at each step."""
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
    return optimizers.lazy_adam(rate, b1=b1, b2=b2, eps=eps)


OPTIMIZERS = Registry("optimizer", {f.__name__: f for f in (sgd, adagrad, adam, adamw, lazy_adam)})


def _dense(optimizer: Optimizer) -> Optimizer:
    def update(grads: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        return optimizer.update(rows.to_dense(grads), state, params)

    return Optimizer(optimizer.init, update)


def _require_fractions(**options: float) -> None:
    for name, value in options.items():
        require(0 <= value < 1, f"The optimizer's {name} must be from 0 to below 1, not {value}.")


def _require_non_negative(**options: float) -> None:
    for name, value in options.items():
        require(value >= 0, f"The optimizer's {name} must be at least 0, not {value}.")
