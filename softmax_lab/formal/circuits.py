"""The weights of the hand-built transformers, after Chiang and Cholak (2022).

A `Circuit` holds only the matrices that the paper writes down, as maps from and to the residual
stream. `encoder_weights` lays it out as parameters of the `Encoder` that is also trained.
"""

import dataclasses
import math
from typing import Any

import numpy as np

from softmax_lab.models.architecture import Architecture


@dataclasses.dataclass(frozen=True)
class Layer:
    """Heads of one dimension and a feed-forward network, without biases.

    Each matrix has a row for each head or hidden unit, and a column for each coordinate. Head h
    scores `(query[h]·x_i)(key[h]·x_j)`, and adds `output[h]` times its mean of `value[h]·x_j`.
    Hidden unit u adds `update[u]` times `relu(hidden[u]·x)`.
    """

    query: np.ndarray
    key: np.ndarray
    value: np.ndarray
    output: np.ndarray
    hidden: np.ndarray
    update: np.ndarray


@dataclasses.dataclass(frozen=True)
class Circuit:
    """`tokens` has a row for each token, and `positions` one each for [i = 1], i/n and (−1)^i."""

    tokens: np.ndarray
    positions: np.ndarray
    layers: tuple[Layer, ...]
    readout: np.ndarray


def parity(c: float) -> Circuit:
    """Counts the k ones, marks position k, and asks whether that position is odd or even."""
    zero, one, cls, i_over_n, sign, k_over_n, one_over_n, at_k, logit = np.eye(9)
    gap = k_over_n - i_over_n
    mark = _layer(
        9,
        value=[one, cls],
        output=[k_over_n, one_over_n],
        # A triangular bump, which at whole numbers is [i = k] / n.
        hidden=[gap - one_over_n, gap, gap + one_over_n],
        update=[at_k, -2 * at_k, at_k],
    )
    compare = _layer(
        9, query=[c * cls] * 2, key=[-sign, sign], value=[at_k] * 2, output=[logit, -logit]
    )
    positions = np.array([0 * sign, i_over_n, sign])
    return Circuit(np.array([zero, one, cls]), positions, (mark, compare), logit)


def first(c: float) -> Circuit:
    """Gives position 1 the value ±1/2 and all others exactly 0, then attends to it."""
    zero, one, cls, at_1, one_at_1, logit = np.eye(6)
    mark = _layer(6, hidden=[at_1 - zero - cls], update=[one_at_1])
    fetch = _layer(6, query=[c * cls], key=[at_1], value=[one_at_1 - at_1 / 2], output=[logit])
    return Circuit(np.array([zero, one, cls]), np.outer([1, 0, 0], at_1), (mark, fetch), logit)


def first_flawed(c: float) -> Circuit:
    """Attends to position 1, but every position votes ±1/2, so long strings outvote it."""
    zero, one, cls, at_1, logit = np.eye(5)
    vote = _layer(5, query=[c * cls], key=[at_1], value=[(one - zero - cls) / 2], output=[logit])
    return Circuit(np.array([zero, one, cls]), np.outer([1, 0, 0], at_1), (vote,), logit)


def mirrored(circuit: Circuit) -> Circuit:
    """The same circuit on (x, −x). The mean is then 0, so layer norm only rescales a position."""

    def write(matrix: np.ndarray) -> np.ndarray:
        return np.concatenate([matrix, -matrix], -1)

    def read(matrix: np.ndarray) -> np.ndarray:
        # Half from each copy, so that the rounding error of layer norm's mean cancels.
        return write(matrix) / 2

    layers = tuple(
        Layer(
            query=read(layer.query),
            key=read(layer.key),
            value=read(layer.value),
            output=write(layer.output),
            hidden=read(layer.hidden),
            update=write(layer.update),
        )
        for layer in circuit.layers
    )
    return Circuit(write(circuit.tokens), write(circuit.positions), layers, read(circuit.readout))


def with_cross_entropy(circuit: Circuit, eta: float) -> Circuit:
    """Adds a layer that leaves only (s, −s, 0, …), which layer norm at ε = 0 blows up to one size.

    The cross-entropy is then `eta` nats at every length.
    """
    width, s = len(circuit.readout), circuit.readout
    axes = np.eye(width)
    pair = axes[0] - axes[1]
    # x = relu(x) − relu(−x). The logit has two units of its own, so that s = 0 stays exactly 0.
    erase = _layer(width, hidden=[*axes, *-axes, s, -s], update=[*-axes, *axes, pair, -pair])
    gain = -math.log(math.expm1(eta)) / math.sqrt(width / 2)
    return dataclasses.replace(circuit, layers=(*circuit.layers, erase), readout=gain * axes[0])


def encoder_weights(
    circuit: Circuit, *, scaling: str, layer_norm_eps: float | None
) -> tuple[Architecture, dict[str, Any]]:
    """The architecture and the float64 parameters of an `Encoder` that computes the circuit."""
    width = len(circuit.readout)
    architecture = Architecture(
        width=width,
        layers=len(circuit.layers),
        heads=max(len(layer.value) for layer in circuit.layers),
        head_dim=1,
        ffn_width=max(1, *(len(layer.hidden) for layer in circuit.layers)),
        norm="none" if layer_norm_eps is None else "post",
        layer_norm_eps=layer_norm_eps or 0.0,
        positions="features",
        scaling=scaling,
        dtype=np.float64,
    )
    heads, units = architecture.heads, architecture.ffn_width

    def rows(matrix: np.ndarray, count: int) -> np.ndarray:
        return np.pad(matrix, ((0, count - len(matrix)), (0, 0)))

    def linear(*parts: np.ndarray) -> dict[str, np.ndarray]:
        weight = np.concatenate(parts)
        return {"weight": weight, "bias": np.zeros(len(weight))}

    def block(layer: Layer) -> dict[str, Any]:
        sublayers: dict[str, Any] = {
            "attention": {
                "query": linear(rows(layer.query, heads)),
                "key_value": linear(rows(layer.key, heads), rows(layer.value, heads)),
                "output": linear(rows(layer.output, heads).T),
            },
            "feed_forward": {
                "hidden": linear(rows(layer.hidden, units)),
                "output": linear(rows(layer.update, units).T),
            },
        }
        return sublayers | {
            f"{name}_residual": {"norm": {"scale": np.ones(width), "bias": np.zeros(width)}}
            for name in sublayers
            if layer_norm_eps is not None
        }

    blocks = {f"layer_{index}": block(layer) for index, layer in enumerate(circuit.layers)}
    return architecture, {
        "embedding": circuit.tokens,
        "transformer": {"positions": {"table": circuit.positions}, **blocks},
        "readout": linear(circuit.readout[None]),
    }


def _layer(width: int, **rows: list[np.ndarray]) -> Layer:
    """A layer with these rows; a matrix that is not named is zero."""
    names = (field.name for field in dataclasses.fields(Layer))
    return Layer(**{name: np.reshape(rows.get(name, []), (-1, width)) for name in names})
