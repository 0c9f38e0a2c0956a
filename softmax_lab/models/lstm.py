"""A multi-layer LSTM with dropout between layers and none through time (Zaremba et al., 2014)."""

import math
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from softmax_lab.errors import require
from softmax_lab.models.body import Body, check_options

State = tuple[Float[Array, "batch width"], Float[Array, "batch width"]]
"""The cell and the output."""


def _scan(drive: Array, kernel: Array, state: State) -> tuple[State, Array]:
    def step(state: State, drive: Array) -> tuple[State, Array]:
        cell, output = state
        gates = (drive + output @ kernel).astype(cell.dtype)
        admit, keep, candidate, emit = jnp.split(gates, 4, axis=-1)
        cell = nn.sigmoid(keep) * cell + nn.sigmoid(admit) * jnp.tanh(candidate)
        output = (nn.sigmoid(emit) * jnp.tanh(cell)).astype(output.dtype)
        return (cell, output), output

    return jax.lax.scan(step, state, drive)


@jax.custom_vjp
def recur(
    drive: Float[Array, "time batch gates"], kernel: Float[Array, "width gates"], state: State
) -> tuple[State, Float[Array, "time batch width"]]:
    """One layer's last state and outputs, given the inputs' share of the gates, `x W + b`.

    The gates are in PyTorch's order: input, forget, candidate, output.
    """
    return _scan(drive, kernel, state)


def _recur_forward(drive: Array, kernel: Array, state: State) -> tuple[Any, Any]:
    result, pullback = jax.vjp(lambda drive, state: _scan(drive, kernel, state), drive, state)
    return result, (pullback, jnp.concatenate([state[1][None], result[1][:-1]]))


def _recur_backward(residuals: Any, cotangent: Any) -> tuple[Array, Array, State]:
    """The kernel's gradient is one large product after the scan, not a thin one in each step."""
    pullback, previous = residuals
    drive_grad, state_grad = pullback(cotangent)
    return drive_grad, jnp.einsum("tbw,tbg->wg", previous, drive_grad), state_grad


recur.defvjp(_recur_forward, _recur_backward)


class LSTM(Body):
    """See `lstm`."""

    width: int
    layers: int
    dropout: float
    init_scale: float
    dtype: Any

    @property
    def input_dim(self) -> int:
        return self.width

    @property
    def output_dim(self) -> int:
        return self.width

    @property
    def embedding_scale(self) -> float:
        return self.init_scale / math.sqrt(3)

    @nn.nowrap
    def initial_carry(self, batch_size: int) -> tuple[State, ...]:
        shape = (batch_size, self.width)
        return tuple((jnp.zeros(shape), jnp.zeros(shape)) for _ in range(self.layers))

    @nn.compact
    def __call__(
        self, inputs: Float[Array, "batch length dim"], carry: Any, *, train: bool = False
    ) -> tuple[Float[Array, "batch length dim"], tuple[State, ...]]:
        def uniform(key: Array, shape: tuple[int, ...], dtype: Any = jnp.float32) -> Array:
            return jax.random.uniform(key, shape, dtype, -self.init_scale, self.init_scale)

        dropout = nn.Dropout(self.dropout, deterministic=not train)
        x, states = inputs.swapaxes(0, 1), []
        for layer, (cell, output) in enumerate(carry):
            project = nn.Dense(
                4 * self.width, dtype=self.dtype, kernel_init=uniform, name=f"input_{layer}"
            )
            kernel = self.param(f"recurrent_{layer}", uniform, (self.width, 4 * self.width))
            (cell, output), x = recur(
                project(dropout(x)), kernel.astype(self.dtype), (cell, output.astype(self.dtype))
            )
            states.append((cell, output.astype(cell.dtype)))
        return dropout(x).swapaxes(0, 1), tuple(states)


def lstm(
    *,
    width: int = 200,
    layers: int = 2,
    dropout: float = 0.0,
    init_scale: float = 0.1,
    dtype: Any = jnp.float32,
) -> Body:
    """An LSTM whose state is carried from one window to the next (Zaremba et al., 2014).

    Weights start uniform within ±`init_scale`. The cell stays in float32 whatever the `dtype`.
    """
    check_options("lstm", dropout=dropout, width=width, layers=layers)
    require(init_scale > 0, f"lstm's init_scale must be above 0, not {init_scale}.")
    return LSTM(width, layers, dropout, init_scale, dtype)
