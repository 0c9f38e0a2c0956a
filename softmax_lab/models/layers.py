"""A transformer's sublayers. They start from PyTorch's distributions, as the papers' models do."""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from softmax_lab import attention
from softmax_lab.models.architecture import Architecture
from softmax_lab.models.positions import Index, rotate

Stream = Float[Array, "batch length width"]
KeysAndValues = tuple[Array, Array]
"""Each is `[batch, keys, heads, head_dim]`."""


class Linear(nn.Module):
    """x Wᵀ + b. W starts within ±`bound`, by default 1/√fan_in; b likewise, or at zero.

    W is `[outputs, inputs]`, the order in which autodiff produces its gradient. Flax's own order
    costs a transpose in every step, which small models notice.
    """

    outputs: int
    dtype: Any
    bound: float | None = None
    zero_bias: bool = False

    @nn.compact
    def __call__(self, x: Float[Array, "*batch inputs"]) -> Float[Array, "*batch outputs"]:
        def uniform(key: Array, shape: tuple[int, ...]) -> Array:
            bound = self.bound or 1 / math.sqrt(x.shape[-1])
            return jax.random.uniform(key, shape, jnp.float32, -bound, bound)

        weight = self.param("weight", uniform, (self.outputs, x.shape[-1]))
        bias = self.param(
            "bias", nn.initializers.zeros if self.zero_bias else uniform, (self.outputs,)
        )
        x, weight, bias = (array.astype(self.dtype) for array in (x, weight, bias))
        return jnp.einsum("...i,oi->...o", x, weight) + bias


def layer_norm(x: Array, eps: float) -> Array:
    """(x − mean) / √(variance + ε). A constant vector gives 0, also at ε = 0."""
    centred = x - x.mean(-1, keepdims=True)
    variance = jnp.mean(centred**2, -1, keepdims=True) + eps
    return centred * jax.lax.rsqrt(variance if eps else jnp.where(variance == 0, 1, variance))


class LayerNorm(nn.Module):
    """`layer_norm` with a learnt gain and shift. Flax's own gives NaN for 0/0."""

    eps: float

    @nn.compact
    def __call__(self, x: Stream) -> Stream:
        gain = self.param("scale", nn.initializers.ones, x.shape[-1:])
        shift = self.param("bias", nn.initializers.zeros, gain.shape)
        return layer_norm(x, self.eps) * gain + shift


class FeedForward(nn.Module):
    """W₂ relu(W₁ x + b₁) + b₂."""

    architecture: Architecture

    @nn.compact
    def __call__(self, x: Stream) -> Stream:
        a = self.architecture
        hidden = nn.relu(Linear(a.ffn_width, a.dtype, name="hidden")(x))
        return Linear(a.width, a.dtype, name="output")(hidden)


class Attention(nn.Module):
    """Multi-head attention in two halves, so that keys and values can be cached or come from
    another sequence: `keys_and_values`, then the call itself.

    With "intermediates" mutable, it sows its `weights` and `attention.diagnose`'s `diagnostics`.
    """

    architecture: Architecture

    def setup(self) -> None:
        a = self.architecture
        inner = a.heads * a.head_dim
        xavier = math.sqrt(6 / (a.width + 3 * inner))  # For Q, K and V as one matrix.
        self.query = Linear(inner, a.dtype, xavier, zero_bias=True)
        self.key_value = Linear(2 * inner, a.dtype, xavier, zero_bias=True)
        self.output = Linear(a.width, a.dtype, zero_bias=True)
        self.variants = {
            "scaling": self._with_learnt_options(attention.SCALINGS.bind(a.scaling), "scaling"),
            "normalizer": self._with_learnt_options(
                attention.NORMALIZERS.bind(a.normalizer), "normalizer"
            ),
        }

    def keys_and_values(self, source: Stream, positions: Index) -> KeysAndValues:
        """What queries can read of the source."""
        keys, values = jnp.split(self.key_value(source), 2, -1)
        return self._heads(keys, positions), self._heads(values, None)

    def __call__(
        self,
        x: Stream,
        positions: Index | None,
        source: KeysAndValues,
        mask: Bool[Array, "#batch #heads #length keys"] | None = None,
        causal: bool = False,
    ) -> Stream:
        q, (k, v) = self._heads(self.query(x), positions), source
        options: dict[str, Any] = {**self.variants, "mask": mask, "causal": causal}
        if self.is_mutable_collection("intermediates"):
            self.sow("intermediates", "weights", attention.weights(q, k, **options))
            self.sow("intermediates", "diagnostics", attention.diagnose(q, k, **options))
        return self.output(attention.attend(q, k, v, **options).reshape(*x.shape[:2], -1))

    def _heads(self, x: Array, positions: Index | None) -> Array:
        x = x.reshape(*x.shape[:2], self.architecture.heads, -1)
        is_rotary = self.architecture.positions == "rotary"
        return rotate(x, positions) if is_rotary and positions is not None else x

    def _with_learnt_options(
        self, variant: functools.partial[Any], kind: str
    ) -> Callable[..., Any]:
        def start(_: Any, value: Any, name: str) -> Array:
            ones = jnp.ones(self.architecture.heads, jnp.float32)
            return ones * attention.scalings.per_head(value, ones, axis=-1, name=name)

        learnt = {
            name: self.param(f"{kind}_{name}", start, option.default, f"The {kind}'s {name}")
            for name, option in inspect.signature(variant).parameters.items()
            if self.architecture.learn_per_head and option.annotation == attention.PerHead
        }
        return functools.partial(variant, **learnt)


class Residual(nn.Module):
    """What surrounds a sublayer f: `residual.leave(x, f(residual.enter(x)), train)`."""

    architecture: Architecture

    def setup(self) -> None:
        self.norm = LayerNorm(self.architecture.layer_norm_eps)
        self.dropout = nn.Dropout(self.architecture.dropout)

    def enter(self, x: Stream) -> Stream:
        """The sublayer's input."""
        return self.norm(x) if self.architecture.norm == "pre" else x

    def leave(self, x: Stream, update: Stream, train: bool) -> Stream:
        """The stream after the sublayer."""
        x = x + self.dropout(update, deterministic=not train)
        return self.norm(x) if self.architecture.norm == "post" else x
