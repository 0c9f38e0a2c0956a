"""A transformer's sublayers. They start from PyTorch's distributions, as the papers' models do."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Integer

from softmax_lab import attention
from softmax_lab.models.architecture import Architecture
from softmax_lab.models.learnt_options import learnt_values, with_learnt
from softmax_lab.models.norms import Norm

Stream = Float[Array, "batch length width"]
Index = Integer[Array, "#batch length"]
KeysAndValues = tuple[Array, ...]
"""Each is `[batch, keys, kv_heads, head_dim]`. What a position scheme has `read` may follow."""

_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "relu": nn.relu,
    "gelu": functools.partial(nn.gelu, approximate=False),
    "gelu_tanh": functools.partial(nn.gelu, approximate=True),
}
_GATES = {"swiglu": nn.silu, "geglu": _ACTIVATIONS["gelu_tanh"]}


class Positions(NamedTuple):
    """Where the tokens are, and the arrays that the position scheme learns.

    Attributes:
        ids: The queries' positions.
        key_ids: The keys', cached ones included.
        real: False at padding, or None if there is none.
    """

    ids: Index
    params: Mapping[str, Any]
    key_ids: Index
    real: Any


class Linear(nn.Module):
    """x Wᵀ + b. W starts within ±`bound`, by default 1/√fan_in; b likewise, or at zero.

    W is `[outputs, inputs]`, the order in which autodiff produces its gradient. Flax's own order
    costs a transpose in every step, which small models notice.
    """

    outputs: int
    dtype: Any
    bound: float | None = None
    zero_bias: bool = False
    use_bias: bool = True

    @nn.compact
    def __call__(self, x: Float[Array, "*batch inputs"]) -> Float[Array, "*batch outputs"]:
        def uniform(key: Array, shape: tuple[int, ...]) -> Array:
            bound = self.bound or 1 / math.sqrt(x.shape[-1])
            return jax.random.uniform(key, shape, jnp.float32, -bound, bound)

        weight = self.param("weight", uniform, (self.outputs, x.shape[-1]))
        y = jnp.einsum("...i,oi->...o", x.astype(self.dtype), weight.astype(self.dtype))
        if not self.use_bias:
            return y
        start = nn.initializers.zeros if self.zero_bias else uniform
        return y + self.param("bias", start, (self.outputs,)).astype(self.dtype)


def stream_norm(a: Architecture, name: str | None = None) -> Norm:
    """The architecture's norm of the residual stream."""
    is_rms = a.norm_type == "rms"
    return Norm(a.layer_norm_eps, is_rms, shift=a.biases == "all" and not is_rms, name=name)


class FeedForward(nn.Module):
    """W₂ f(W₁ x + b₁) + b₂. A gated one has f(W₃ x + b₃) ⊙ (W₁ x + b₁) inside (Shazeer, 2020)."""

    architecture: Architecture

    @nn.compact
    def __call__(self, x: Stream) -> Stream:
        a = self.architecture
        linear = functools.partial(Linear, dtype=a.dtype, use_bias=a.biases == "all")
        hidden = linear(a.ffn_width, name="hidden")(x)
        if a.activation in _GATES:
            hidden = _GATES[a.activation](linear(a.ffn_width, name="gate")(x)) * hidden
        else:
            hidden = _ACTIVATIONS[a.activation](hidden)
        return linear(a.width, name="output")(hidden)


class Attention(nn.Module):
    """Multi-head attention in two halves, so that keys and values can be cached or come from
    another sequence: `keys_and_values`, then the call itself.

    With "intermediates" mutable, it sows its `weights` and `attention.diagnose`'s `diagnostics`.
    """

    architecture: Architecture

    def setup(self) -> None:
        a = self.architecture
        queries, keys = a.heads * a.head_dim, a.kv_heads * a.head_dim
        xavier = math.sqrt(6 / (a.width + queries + 2 * keys))  # For Q, K and V as one matrix.
        linear = functools.partial(Linear, dtype=a.dtype, zero_bias=True)
        self.query = linear(queries, bound=a.query_init * xavier, use_bias=a.biases != "none")
        self.key_value = linear(2 * keys, bound=xavier, use_bias=a.biases != "none")
        self.output = linear(a.width, use_bias=a.biases == "all")
        self.gate = linear(queries, use_bias=a.biases == "all")
        self.query_norm = Norm(a.layer_norm_eps, rms=True, shift=False)
        self.key_norm = Norm(a.layer_norm_eps, rms=True, shift=False)

    def keys_and_values(self, source: Stream, positions: Positions) -> KeysAndValues:
        """What queries can read of the source."""
        a = self.architecture
        k, v = (self._heads(part) for part in jnp.split(self.key_value(source), 2, -1))
        k = self._placed(k, self.key_norm, a.position_scheme.key, positions)
        read = a.position_scheme.read
        if read is None:
            return k, v
        features = read(dict(positions.params), source).astype(jnp.promote_types(a.dtype, "f"))
        real = True if positions.real is None else positions.real[..., None]
        return k, v, jnp.where(real, features, 0)

    @nn.compact
    def __call__(
        self, x: Stream, positions: Positions | None, source: KeysAndValues, **visibility: Any
    ) -> Stream:
        """`visibility` holds those arguments of `attention.attend` that say what a query sees."""
        a, (k, v, *_) = self.architecture, source
        q = self._heads(self.query(x))
        q = self._placed(q, self.query_norm, positions and a.position_scheme.query, positions)
        variants = {
            "scaling": attention.SCALINGS.bind(a.scaling),
            "normalizer": attention.NORMALIZERS.bind(a.normalizer),
        }
        options: dict[str, Any] = visibility | {
            kind: with_learnt(self, kind, bound, x, heads=a.heads, learn_per_head=a.learn_per_head)
            for kind, bound in variants.items()
        }
        if self.is_mutable_collection("intermediates"):
            weights = attention.weights(q, k, **options)
            zeros = {"zero_share": _zero_share(weights, q, k, visibility)}
            self.sow("intermediates", "weights", weights)
            self.sow("intermediates", "diagnostics", attention.diagnose(q, k, **options) | zeros)
            self.sow("intermediates", "learnt", learnt_values({v: options[v] for v in variants}))
        mixed = attention.attend(q, k, v, **options).reshape(*x.shape[:2], -1)
        return self.output(mixed * nn.sigmoid(self.gate(x)) if a.output_gate else mixed)

    def _heads(self, x: Array) -> Array:
        return x.reshape(*x.shape[:2], -1, self.architecture.head_dim)

    def _placed(self, x: Array, norm: Norm, place: Any, positions: Any) -> Array:
        """Queries or keys after any QK-norm, and after the position scheme's function for them."""
        y = norm(x) if self.architecture.qk_norm else x
        return (place(positions.params, y, positions.ids) if place else y).astype(x.dtype)


def _zero_share(weights: Array, q: Array, k: Array, visibility: dict[str, Any]) -> Array:
    """For each query, the share of the keys that it sees whose weight is exactly zero."""
    masks = {name: x for name, x in visibility.items() if name not in ("score_mod", "alibi_slopes")}
    is_visible = attention.weights(jnp.zeros_like(q), jnp.zeros_like(k), **masks) > 0
    return jnp.sum(is_visible & (weights == 0), -1) / jnp.maximum(is_visible.sum(-1), 1)


class Residual(nn.Module):
    """What surrounds a sublayer f: `residual.leave(x, f(residual.enter(x)), train)`."""

    architecture: Architecture

    def setup(self) -> None:
        self.norm = stream_norm(self.architecture)
        self.output_norm = stream_norm(self.architecture)
        self.dropout = nn.Dropout(self.architecture.dropout)

    def enter(self, x: Stream) -> Stream:
        """The sublayer's input."""
        return self.norm(x) if self.architecture.norms_inputs else x

    def leave(self, x: Stream, update: Stream, train: bool) -> Stream:
        """The stream after the sublayer."""
        update = self.output_norm(update) if self.architecture.norm == "sandwich" else update
        x = x + self.dropout(update, deterministic=not train)
        return self.norm(x) if self.architecture.norm == "post" else x
