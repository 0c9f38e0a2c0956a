"""The one transformer: for the constructions, the formal tasks, language models and translation."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Integer

from softmax_lab.attention import KeyInfo
from softmax_lab.errors import require
from softmax_lab.meshes import split_as_a_batch
from softmax_lab.models import position_terms
from softmax_lab.models.architecture import Architecture
from softmax_lab.models.cache import Cache, append
from softmax_lab.models.layers import (
    Attention,
    FeedForward,
    Index,
    KeysAndValues,
    Positions,
    Residual,
    Stream,
    stream_norm,
)
from softmax_lab.models.view import Visibility, enter

CPU_TOKENS = 512
"""In inference, a CPU's feed-forward network takes this many at once, to stay in its cache."""


class Memory(NamedTuple):
    """Another sequence's keys and values for each layer, and each of its tokens' segment.

    A query sees the keys of its own segment or, if queries have none, all but those of segment 0.
    """

    layers: tuple[KeysAndValues, ...]
    segments: Integer[Array, "batch keys"]


class Block(nn.Module):
    """Self-attention, attention to any `memory`, then a feed-forward network.

    Attributes:
        in_order: Whether the positions rise by one along each sequence.
        rows: Only this many leading rows are computed.
    """

    architecture: Architecture
    in_order: bool
    rows: int | None
    train: bool

    def __call__(self, x: Stream, *context: Any) -> tuple[Stream, KeysAndValues]:
        x, source = self.attend(x, *context)
        return self.transform(x), source

    @nn.compact
    def attend(
        self,
        x: Stream,
        positions: Positions,
        visibility: Visibility,
        past: KeysAndValues | None,
        memory: tuple[KeysAndValues, Visibility] | None,
    ) -> tuple[Stream, KeysAndValues]:
        """The stream after attention, and the keys and values with those of `past`."""
        a, rows = self.architecture, self.rows
        own = PositionParams(a.position_scheme.layer_init, name="positions")()
        positions = positions._replace(params={**positions.params, **own})
        attention, residual = self._sublayer(Attention, "attention")
        inputs = residual.enter(x)
        source = attention.keys_and_values(inputs, positions)
        if past is not None:
            source = append(past, source, visibility["query_offset"])
        key_ids = jnp.broadcast_to(positions.key_ids, source[0].shape[:2])
        has_no_gaps = self.in_order and "mask" not in visibility  # A mask may hide any token.
        keys = KeyInfo(key_ids, source[2] if source[2:] else None, has_no_gaps)
        terms = position_terms.options(a, dict(positions.params), keys, in_order=self.in_order)
        visibility = visibility | self._fixed_visibility() | terms
        positions = positions._replace(ids=positions.ids[:, :rows])
        update = attention(inputs[:, :rows], positions, source, **visibility)
        x = residual.leave(x[:, :rows], update, self.train)
        if memory is not None:
            attention, residual = self._sublayer(Attention, "cross_attention")
            update = attention(residual.enter(x), None, memory[0], **memory[1])
            x = residual.leave(x, update, self.train)
        return x, source

    @nn.compact
    def transform(self, x: Array) -> Array:
        """The stream after the feed-forward network, which reads each token on its own."""
        feed_forward, residual = self._sublayer(FeedForward, "feed_forward")
        return residual.leave(x, feed_forward(residual.enter(x)), self.train)

    @nn.nowrap
    def _sublayer(self, kind: type[nn.Module], name: str) -> tuple[Any, Residual]:
        a = self.architecture
        return kind(a, name=name), Residual(a, name=f"{name}_residual")

    @nn.nowrap
    def _fixed_visibility(self) -> Visibility:
        """The part that is known when compiling, which `remat` would turn into traced values."""
        a = self.architecture
        visibility: Visibility = {"causal": a.causal}
        if a.window:
            visibility["window"] = (a.window - 1, 0 if a.causal else a.window - 1)
        if self.rows:
            visibility["query_offset"] = 0
        return visibility


class PositionParams(nn.Module):
    """Owns the arrays that the position scheme learns."""

    make: Callable[[Array], dict[str, Any]] | None

    @nn.compact
    def __call__(self) -> dict[str, Any]:
        if self.make and self.is_initializing():
            for name, array in self.make(self.make_rng("params")).items():
                self.put_variable("params", name, array)
        return dict(self.variables.get("params", {}))


class Transformer(nn.Module):
    """Positions and a stack of blocks. Token embeddings and the output layer are the caller's."""

    architecture: Architecture

    @nn.compact
    def __call__(
        self,
        x: Stream,
        *,
        positions: Index | None = None,
        real: Bool[Array, "batch length"] | None = None,
        lengths: Integer[Array, " batch"] | None = None,
        segments: Integer[Array, "batch length"] | None = None,
        memory: Memory | None = None,
        cache: Cache | None = None,
        rows: int | None = None,
        train: bool = False,
        layer_by_layer: bool = False,
    ) -> tuple[Stream, Any]:
        """The final hidden states, and the `Cache` with these tokens added, or None.

        Give at most one of `real`, `lengths`, `segments` and `cache`. Whatever stands under
        padding changes no real output and no gradient.

        Args:
            x: Embedded tokens.
            positions: By default, each token's rank among the real ones, or within its segment.
            real: False at padding, on either side.
            lengths: For padding on the right, which the attention kernels need no mask for.
            segments: For packed rows, each token's sequence, counted from 1. 0 pads.
            memory: An encoder's output, for a decoder.
            cache: The tokens before these, for a causal model. Past its size, outputs are NaN.
            rows: For an encoder, computes only this many leading rows of the last layer.
            train: Whether to apply dropout.
            layer_by_layer: For inference outside `jit`: compiles one layer and runs it for each,
                which for 30 layers saves ten seconds at every new length. The cache is then
                updated in place, so use only the one that is returned.
        """
        a = self.architecture
        _check_shapes(a, x, positions=positions, real=real, lengths=lengths, segments=segments)
        assert sum(given is not None for given in (real, lengths, segments, cache)) <= 1
        assert (cache is None or a.causal) and (rows is None or not a.causal)
        params = PositionParams(a.position_scheme.init, name="positions")()
        in_order = positions is None or segments is not None
        start = _compiled_enter if layer_by_layer else enter
        x, view = start(a, params, x, positions, real, lengths, segments, cache)
        x = split_as_a_batch(nn.Dropout(a.dropout)(x, deterministic=not train))
        block, sources = nn.remat(Block) if a.remat else Block, []
        for layer in range(a.layers):
            wanted, name = rows if layer == a.layers - 1 else None, f"layer_{layer}"
            if layer_by_layer:
                own: Any = self.get_variable("params", name)
                run: Any = functools.partial(
                    _compiled_block, a.of_layer(layer), in_order, wanted, own
                )
            else:
                run = block(a.of_layer(layer), in_order, wanted, train, name=name)
            x, source = run(
                x,
                view.positions,
                view.visibility,
                None if cache is None else cache.layers[layer],
                None if memory is None else (memory.layers[layer], _reading(memory, segments)),
            )
            x = split_as_a_batch(x)
            sources.append(source)
        if a.norms_inputs and layer_by_layer:
            x = _compiled_norm(a, self.get_variable("params", "final_norm"), x)
        elif a.norms_inputs:
            x = stream_norm(a, "final_norm")(x)
        if cache is None:
            return x, None
        filled = cache.filled + x.shape[1]
        x = jnp.where(filled[0] <= cache.positions.shape[1], x, jnp.nan)
        return x, Cache(filled, view.positions.key_ids, tuple(sources), cache.padding)


_compiled_enter = jax.jit(enter, static_argnums=0)


@functools.partial(jax.jit, static_argnums=(0, 1, 2), donate_argnames="past")
def _compiled_block(
    a: Architecture,
    in_order: bool,
    rows: int | None,
    params: Any,
    x: Stream,
    positions: Positions,
    visibility: Visibility,
    past: KeysAndValues | None,
    memory: Any,
) -> tuple[Stream, KeysAndValues | None]:
    block: Any = functools.partial(Block(a, in_order, rows, train=False).apply, {"params": params})
    x, source = block(x, positions, visibility, past, memory, method="attend")
    whole = functools.partial(block, method="transform")

    def in_pieces(x: Array) -> Array:
        return jax.lax.map(whole, x.reshape(-1, a.width), batch_size=CPU_TOKENS).reshape(x.shape)

    return jax.lax.platform_dependent(x, cpu=in_pieces, default=whole), past and source


@functools.partial(jax.jit, static_argnums=0)
def _compiled_norm(a: Architecture, params: Any, x: Stream) -> Any:
    return stream_norm(a).apply({"params": params}, x)


def _check_shapes(a: Architecture, x: Any, **given: Any) -> None:
    require(
        x.ndim == 3 and x.shape[2] == a.width,
        f"The transformer reads [batch, length, {a.width}], not {x.shape}.",
    )
    batch, length, _ = x.shape
    allowed: dict[str, Any] = {"lengths": [(batch,)], "positions": [(batch, length), (1, length)]}
    for name, array in given.items():
        shapes = allowed.get(name, [(batch, length)])
        if array is not None:
            require(array.shape in shapes, f"{name} must be {shapes[0]}, not {array.shape}.")


def _reading(memory: Memory, segments: Any) -> Visibility:
    if segments is None:
        return {"mask": memory.segments[:, None, None] > 0}
    return {"segment_ids": (segments, memory.segments)}


def attention_report(
    intermediates: dict[str, Any], real: Bool[Array, "batch length"]
) -> tuple[dict[str, Array], dict[str, Array]]:
    """Scalars and images, by tag, from what a `Transformer` sowed on a full pass.

    Scalars are means over heads and real queries, but a learnt option has one for each head. An
    image shows one head on the first sequence, a row for each query, with the row's largest weight
    white.
    """
    scalars, images = {}, {}
    for layer, sown in intermediates.items():
        (diagnostics,), (weights,) = sown["attention"]["diagnostics"], sown["attention"]["weights"]
        for name, values in diagnostics.items():
            scalars[f"attention/{layer}/{name}"] = values.mean(where=real[:, None])
        for name, values in sown["attention"]["learnt"][0].items():
            means = values if values.ndim == 1 else values.mean((0, 1), where=real[..., None])
            scalars |= {f"attention/{layer}/{name}/head_{h}": x for h, x in enumerate(means)}
        for head, picture in enumerate(weights[0] * real[0, :, None]):
            brightest = jnp.maximum(picture.max(-1, keepdims=True), 1e-30)
            images[f"attention/{layer}/head_{head}"] = jnp.minimum(picture / brightest, 1)
    return scalars, images
