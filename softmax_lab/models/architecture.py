"""The sizes and options of a transformer."""

import dataclasses
from typing import Any, Literal

import jax.numpy as jnp

from softmax_lab.errors import require

Norm = Literal["pre", "post", "none"]
TextPositions = Literal["learnt", "sinusoidal", "rotary", "none"]
Positions = Literal[TextPositions, "first", "parity", "features"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Architecture:
    """Everything but the weights.

    Attributes:
        head_dim: 0 means width / heads.
        ffn_width: 0 means four times the width.
        norm: Layer norm before each sublayer (and at the end), after each residual sum, or nowhere.
        positions: See `models.positions`. `max_positions` is the size of the learnt table.
        learn_per_head: Whether the `attention.PerHead` options of the scaling and the normaliser
            are trained, starting from the values in their call strings.
        dtype: The type of the matrix products. Layer norm and softmax run in at least float32.
    """

    width: int
    layers: int
    heads: int
    head_dim: int = 0
    ffn_width: int = 0
    norm: Norm = "pre"
    layer_norm_eps: float = 1e-5
    positions: Positions = "rotary"
    max_positions: int = 1024
    causal: bool = False
    dropout: float = 0.0
    scaling: str = "sqrt_d"
    normalizer: str = "softmax"
    learn_per_head: bool = True
    dtype: Any = jnp.float32

    def __post_init__(self) -> None:
        for key in ("width", "layers", "heads", "max_positions"):
            require(getattr(self, key) >= 1, f"The transformer's {key} must be at least 1.")
        for key in ("head_dim", "ffn_width", "layer_norm_eps"):
            require(getattr(self, key) >= 0, f"The transformer's {key} must not be negative.")
        require(0 <= self.dropout < 1, f"dropout must be in [0, 1), not {self.dropout}.")
        require(
            self.head_dim or self.width % self.heads == 0,
            f"heads={self.heads} must divide width={self.width}, unless head_dim is set.",
        )
        object.__setattr__(self, "head_dim", self.head_dim or self.width // self.heads)
        object.__setattr__(self, "ffn_width", self.ffn_width or 4 * self.width)
        require(
            self.positions != "rotary" or self.head_dim % 2 == 0,
            f"Rotary positions need an even head_dim, not {self.head_dim}.",
        )
        require(
            not (self.causal and self.positions in ("parity", "features")),
            f"positions={self.positions} reads the whole length, which a causal model cannot know.",
        )
