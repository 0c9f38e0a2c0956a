"""A softmax within each token's own class, whose rows lie together in the table.

The tokens are sorted by target and cut into tiles, and the table is cut into chunks. Only the pairs
of a tile and a chunk that have a class in common are multiplied, many pairs in one batched product.
The backward pass computes each pair's logits again.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from softmax_lab import online_softmax
from softmax_lab.chunks import rows_of
from softmax_lab.heads.fused import devices, gradients, sums
from softmax_lab.heads.fused.softmax import Softmax
from softmax_lab.heads.fused.sums import PerToken, Sums
from softmax_lab.heads.kernels import routing, tiling
from softmax_lab.heads.kernels.blocks import LogitBlock, in_place
from softmax_lab.heads.kernels.precision import precise
from softmax_lab.heads.kernels.sharding import Placement, varying_alike
from softmax_lab.heads.kernels.tiling import Platform

Spans = tuple[Int[Array, " tokens"], Int[Array, " tokens"]]
"""For each token, the first row of its class, and the row after the last."""


def within_classes(
    block: LogitBlock,
    targets: Int[Array, " tokens"],
    spans: Spans,
    longest: int | None,
    placement: Placement,
) -> PerToken:
    """`log p(target | class)`, or 0 where the target is negative.

    `longest` bounds the classes' sizes. Without it, an accelerator's loop has no static length.
    """

    def on_device(softmaxes: list[Softmax], spans: Spans, _: None) -> PerToken:
        (block,), targets = softmaxes[0].blocks, softmaxes[0].targets
        found = _sums(longest, *varying_alike((block, targets, spans)))
        return sums.statistics(found, targets >= 0).log_prob

    placement = placement._replace(vocab=())
    return devices.on_each_device(on_device, [Softmax([block], targets)], spans, None, placement)


class _Pairs(NamedTuple):
    """Some pairs of a tile and a chunk. An item past the last token is padding."""

    items: Int[Array, "pairs tile"]
    starts: Int[Array, " pairs"]
    """Each chunk's first row."""
    features: Float[Array, "pairs tile width"]
    vectors: Float[Array, "pairs chunk width"]
    logits: Float[Array, "pairs chunk tile"]
    """−∞ outside each token's class."""
    is_target: Bool[Array, "pairs chunk tile"]


def _forward(
    longest: int | None, platform: Platform, block: LogitBlock, targets: Array, spans: Any
) -> Sums:
    def visit(found: Sums, pairs: _Pairs) -> Sums:
        items, logits = pairs.items, pairs.logits
        # A token may be in several of the pairs, and they all need its new peak.
        peaks = found.peak.at[items].max(online_softmax.peak_of(logits, axis=1), mode="drop")
        peak, decay = online_softmax.raised(*(routing.take(x, items) for x in (found.peak, peaks)))
        others = routing.put(found.others, items, decay * routing.take(found.others, items))
        terms = jnp.where(pairs.is_target, 0, jnp.exp(logits - peak[:, None]))
        target = jnp.where(pairs.is_target, logits, 0).sum(axis=1)
        return Sums(
            peaks,
            others.at[items].add(terms.sum(axis=1), mode="drop"),
            found.target.at[items].add(target, mode="drop"),
        )

    start = Softmax([block], targets).no_sums()
    return _for_pairs(visit, start, block, targets, spans, longest, platform)


def _backward(
    longest: int | None,
    platform: Platform,
    block: LogitBlock,
    targets: Array,
    spans: Any,
    known: Any,
) -> LogitBlock:
    def visit(grad: LogitBlock, pairs: _Pairs) -> LogitBlock:
        peak, by_others, by_target = (routing.take(x, pairs.items)[:, None] for x in known)
        g = jnp.where(pairs.is_target, by_target, by_others * jnp.exp(pairs.logits - peak))
        rounded = g.astype(pairs.features.dtype)
        by_features, by_table = _dot(rounded.mT, pairs.vectors), _dot(rounded, pairs.features)
        assert grad.bias is not None
        return LogitBlock(
            grad.features.at[pairs.items].add(by_features, mode="drop"),
            _add_chunks(grad.table, pairs.starts, by_table),
            _add_chunks(grad.bias, pairs.starts, g.sum(axis=2)),
        )

    zeros = gradients.zeros(block)
    zeros = zeros._replace(features=zeros.features.astype(precise(zeros.features)))
    grad = _for_pairs(visit, zeros, block, targets, spans, longest, platform)
    return jax.tree.map(lambda x, like: x.astype(like.dtype), grad, block._replace(bias_shift=None))


def _for_pairs(
    visit: Callable[[Any, _Pairs], Any],
    state: Any,
    block: LogitBlock,
    targets: Array,
    spans: Spans,
    longest: int | None,
    platform: Platform,
) -> Any:
    """Folds `visit(state, pairs)` over all pairs of a tile and a chunk that share a class."""
    (tokens,) = targets.shape
    size = platform.class_tokens
    length = min(platform.class_rows, block.rows)
    tiles, chunks = (tokens + size - 1) // size, -(-block.rows // length)
    order = jnp.pad(
        routing.by_key(targets).order, (0, tiles * size - tokens), constant_values=tokens
    )
    start, stop = (routing.take(bound, order) for bound in spans)

    # Each token adds the chunks of its class that no earlier token of its tile has.
    end = (stop + length - 1) // length
    earlier = jnp.where(jnp.arange(tiles * size) % size == 0, 0, jnp.roll(end, 1))
    pairs_so_far = jnp.cumsum(jnp.maximum(end - jnp.maximum(start // length, earlier), 0))
    count, at_once = routing.largest_in_batch(pairs_so_far[-1]), platform.class_pairs
    if platform.static_loops and longest is not None:
        # Neighbouring tiles share the chunks of one class at most, which bounds the pairs.
        shared = min(chunks, (longest + length - 2) // length + 1)
        count = jax.core.min_dim(chunks + (tiles - 1) * shared, tokens * shared)
        if isinstance(count, int):
            at_once = -(-count // -(-count // at_once))

    bisect = isinstance(tokens, int) and tokens > 4096 and not platform.static_loops

    def turn(number: Array, state: Any) -> Any:
        pair = number * at_once + jnp.arange(at_once)
        if bisect:
            token = jnp.searchsorted(pairs_so_far, pair, side="right")
        else:
            token = jnp.sum(pairs_so_far <= pair[:, None], axis=1)
        places = (token // size * size)[:, None] + jnp.arange(size)
        items = routing.take(order, places, fill=tokens)
        firsts = length * (routing.take(end - pairs_so_far, token) + pair)
        starts = jnp.clip(firsts, 0, block.rows - length)  # The last chunk steps back to fit.
        rows = (starts[:, None] + jnp.arange(length))[..., None]

        table, starts = in_place(block.table, starts)
        vectors, bias = (_chunks(values, starts, length) for values in (table, block.bias))
        features = routing.take(block.features, items)
        vectors = vectors.astype(features.dtype)
        logits = block.logits(_dot(vectors, features.mT), bias[..., None], None)
        first = jnp.maximum(routing.take(start, places), firsts[:, None])[:, None]
        is_in = (first <= rows) & (rows < routing.take(stop, places)[:, None])
        is_target = is_in & (routing.take(targets, items)[:, None] == rows)
        logits = jnp.where(is_in, logits, -jnp.inf)
        return visit(state, _Pairs(items, starts, features, vectors, logits, is_target))

    return lax.fori_loop(0, (count + at_once - 1) // at_once, turn, state)


def _chunks(table: Any, starts: Array, length: int) -> Array:
    return jax.vmap(lambda start: rows_of(table, start, length))(starts)


def _add_chunks(table: Array, starts: Array, chunks: Array) -> Array:
    """Adds each chunk to the rows from its start on."""
    whole_rows = lax.ScatterDimensionNumbers(tuple(range(1, chunks.ndim)), (), (0,))
    return lax.scatter_add(table, starts[:, None], chunks, whole_rows, mode="promise_in_bounds")


def _dot(left: Array, right: Array) -> Array:
    return jnp.matmul(left, right, preferred_element_type=precise(left))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _on_platform(function: Callable[..., Any], longest: int | None, *arrays: Any) -> Any:
    return tiling.by_platform(lambda platform: function(longest, platform, *arrays))


@_on_platform.defjvp
def _differentiate_again(
    function: Callable[..., Any], longest: int | None, primals: Any, tangents: Any
) -> Any:
    """Second derivatives go through the loop of static length, which has a reverse mode."""
    platform = tiling.ACCELERATOR._replace(static_loops=True)
    static = functools.partial(function, longest or primals[0].rows, platform)
    return jax.jvp(static, primals, tangents)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _sums(longest: int | None, block: LogitBlock, targets: Array, spans: Spans) -> Sums:
    return _on_platform(_forward, longest, block, targets, spans)


def _sums_forward(longest: int | None, *arrays: Any) -> Any:
    found = _on_platform(_forward, longest, *arrays)
    return found, (arrays, found.peak)


def _sums_backward(longest: int | None, residuals: Any, cotangents: Sums) -> Any:
    arrays, peak = residuals
    known = peak, cotangents.others, cotangents.target
    return _on_platform(_backward, longest, *arrays, known), None, None


_sums.defvjp(_sums_forward, _sums_backward)
