"""cuDNN's flash attention, through `jax.nn.dot_product_attention`, and what it cannot serve.

cuDNN aligns the first query with the first key. For training JAX wants even lengths, and one head
size that is a multiple of 8. Padding meets all of these.

Segments become a mask that all heads share. ALiBi and a sink ride in further coordinates of the
queries and keys: see `_with_low_rank_terms`.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float

from softmax_lab.attention import normalizers
from softmax_lab.attention.kernels import cudnn_mesh, derivatives
from softmax_lab.attention.kernels.flash import WithSink
from softmax_lab.attention.scoring import Operands
from softmax_lab.attention.visibility import Visibility, is_symbolic

MAX_DIM = 128
"""The largest head that every card from Ampere on takes. JAX decides about larger ones."""
MAX_MASKED_PAIRS = 8192**2
"""The mask for segments takes memory for each pair, so longer rows go to the other kernels."""
MAX_ALIBI_KEYS = 256**2
"""A key's position is written as two digits that bfloat16 holds exactly."""
_LOW_RANK_WIDTH = 8


def obstacle(operands: Operands, normalizer: functools.partial[Array]) -> str | None:
    """Why cuDNN cannot compute this call, or None if it can."""
    q, visibility = operands.queries.q, operands.visibility
    has_sink, has_slopes = normalizer.func is normalizers.sink, visibility.slopes is not None
    obstacles = {
        "it has no normalizer but softmax and sink": visibility.cap is not None
        or not (has_sink or normalizer.func is normalizers.softmax),
        f"it takes bfloat16 or float16, not {q.dtype}": q.dtype not in (jnp.bfloat16, jnp.float16),
        "it takes no mask; use causal, window or key_lengths": visibility.mask is not None,
        "it takes no bias": visibility.bias is not None,
        "it takes no score_mod or mask_mod": visibility.batch_and_head is not None,
        "alibi_slopes must be causal": has_slopes and visibility.right != 0,
        "a sink takes no window": has_sink and visibility.left is not None,
        "alibi_slopes and a sink need bfloat16": (has_sink or has_slopes)
        and q.dtype != jnp.bfloat16,
        "it takes no symbolic size": is_symbolic(*q.shape, *operands.v.shape),
        "it takes no empty batch": 0 in q.shape,
        "a window must be causal, with a right side of 0": (
            _is_banded(visibility) and visibility.right != 0
        ),
        "query_offset must be a Python int, unless there is one query and no window": (
            _is_banded(visibility) and visibility.offset is None
        ),
    }
    if found := next((why for why, holds in obstacles.items() if holds), None):
        return found
    if has_slopes and max(q.shape[2], operands.k.shape[2]) > MAX_ALIBI_KEYS:
        return f"alibi_slopes take at most {MAX_ALIBI_KEYS:,} keys"
    width = max(q.shape[3] + _LOW_RANK_WIDTH * (has_sink or has_slopes), operands.v.shape[3])
    return _refusal(jax.ShapeDtypeStruct((1, 2, 1, 8 * -(-width // 8)), q.dtype))


def pays(operands: Operands) -> bool:
    """Whether to prefer it unasked: not for a few queries against a cache, which it would pad."""
    queries, dim = operands.queries.q.shape[2:]
    padding = operands.visibility.offset if _is_banded(operands.visibility) else 0
    if (
        operands.visibility.key_segments is not None
        and queries * operands.k.shape[2] > MAX_MASKED_PAIRS
    ):
        return False
    return max(dim, operands.v.shape[3]) <= MAX_DIM and queries > max(1, (padding or 0) - 1)


@functools.partial(jax.jit, static_argnums=1)
def attend(inputs: WithSink, split: PartitionSpec) -> Float[Array, "batch heads queries value_dim"]:
    """softmax(q·k) · v, in float32 as from the other kernels. The call has no `obstacle`."""
    queries = inputs.operands.queries
    assert queries.factor is not None
    q = (queries.q * queries.factor).astype(queries.q.dtype)
    inputs = inputs._replace(
        operands=inputs.operands._replace(queries=queries._replace(q=q, factor=None))
    )

    def with_pullback(inputs: WithSink) -> tuple[Array, Any]:
        queries, visibility, k, v = inputs.operands

        def call(q: Array, k: Array, v: Array, logit: Array | None) -> Array:
            output = _padded_call(*_with_low_rank_terms(visibility, q, k, v, logit), split)
            return output.astype(jnp.float32)

        return jax.vjp(call, queries.q, k, v, inputs.logit)

    def forward(inputs: WithSink) -> tuple[Array, list[Array]]:
        output, pullback = with_pullback(inputs)
        return output, jax.tree.leaves(pullback)

    def backward(inputs: WithSink, _: Array, residuals: list[Array], d_output: Array) -> WithSink:
        # Only the structure of this second pullback is used, so its forward pass is never run.
        structure: Any = jax.tree.structure(with_pullback(inputs)[1])
        d_output, *residuals = derivatives.varying_together([d_output, *residuals], integers=True)
        dq, dk, dv, d_logit = structure.unflatten(residuals)(d_output)
        queries, visibility = inputs.operands[:2]
        if visibility.slopes is not None and jnp.issubdtype(visibility.slopes.dtype, jnp.floating):
            visibility = dataclasses.replace(visibility, slopes=_d_slopes(inputs, d_output))
        return WithSink(Operands(queries._replace(q=dq), visibility, dk, dv), d_logit)

    return derivatives.with_fast_passes(WithSink.by_rows, forward, backward, inputs)


def kernel(q: Array, k: Array, v: Array, **options: Any) -> Array:
    """The call itself, on `[batch, length, heads, dim]`."""
    return jax.nn.dot_product_attention(q, k, v, scale=1.0, implementation="cudnn", **options)


def _with_low_rank_terms(
    visibility: Visibility, q: Array, k: Array, v: Array, logit: Array | None
) -> tuple[Visibility, Array, Array, Array]:
    """A plain softmax that equals the one with ALiBi and a sink.

    Under causality, −slope · (i − j) is slope · j plus a constant in each row, which the softmax
    ignores. That is a product of a query's number and a key's. A sink is one more key, before the
    others, with a value of zero and the score logit + slope · i. Each factor is split into terms
    that bfloat16 holds exactly, and cuDNN sums their products in float32.
    """
    if visibility.slopes is None and logit is None:
        return visibility, q, k, v
    of_queries, of_keys, row_constant = [], [], jnp.zeros((1,) * 4)
    if visibility.slopes is not None:
        slopes, j = _terms(jax.lax.stop_gradient(visibility.slopes), 2), visibility.key_positions.mT
        of_queries += 2 * slopes
        of_keys += [j % 256] * 2 + [j - j % 256] * 2
        row_constant = (slopes[0] + slopes[1]) * visibility.query_positions
    if logit is not None:
        # Beyond this size the weights no longer change, and the terms stay finite.
        of_queries += _terms(jnp.clip(logit, -1e6, 1e6)[:, None, None] + row_constant, 3)
        of_keys += [jnp.zeros(())] * 3
    q, k = (
        jnp.concat(
            [x, *(jnp.broadcast_to(c, (*x.shape[:3], 1)).astype(x.dtype) for c in own)], axis=3
        )
        for x, own in ((q, of_queries), (k, of_keys))
    )
    if logit is None:
        return visibility, q, k, v
    sink = jnp.zeros_like(k[:, :, :1]).at[..., -3:].set(1)
    k, v = jnp.concat([sink, k], axis=2), jnp.pad(v, [(0, 0), (0, 0), (1, 0), (0, 0)])
    later = {name: getattr(visibility, name) for name in ("offset", "end")}
    later = {name: x + 1 for name, x in later.items() if x is not None}
    return dataclasses.replace(visibility, **later), q, k, v


def _terms(x: Array, count: int) -> list[Array]:
    """Numbers that bfloat16 holds exactly, and that sum to x. The first carries x's gradient."""
    terms, rest = [], jax.lax.stop_gradient(x).astype(jnp.float32)
    for _ in range(count):
        terms.append(jax.lax.reduce_precision(rest, exponent_bits=8, mantissa_bits=7))
        rest -= terms[-1]
    return [terms[0] + (x - jax.lax.stop_gradient(x)), *terms[1:]]


def _d_slopes(inputs: WithSink, d_output: Array) -> Array:
    """Through cuDNN this is lost in rounding. It is computed only if the slopes are learnt."""
    operands = inputs.operands

    def output(slopes: Any) -> Array:
        visibility = dataclasses.replace(operands.visibility, slopes=slopes)
        return inputs._replace(operands=operands._replace(visibility=visibility)).by_rows()

    return jax.vjp(output, operands.visibility.slopes)[1](d_output)[0]


def _is_banded(visibility: Visibility) -> bool:
    """Whether the queries' positions matter. For one query, causality is just a length."""
    queries = visibility.query_positions.shape[2]
    return visibility.left is not None or (visibility.right is not None and queries != 1)


def _padded_call(
    visibility: Visibility, q: Array, k: Array, v: Array, split: PartitionSpec
) -> Array:
    banded = _is_banded(visibility)
    (batch, _, queries, dim), (_, _, keys, value_dim) = q.shape, v.shape
    # Under causality, query i moves to row offset + i of a square.
    offset = (visibility.offset or 0) if banded else 0
    rows, columns = (max(2, n + n % 2) for n in (offset + queries, keys))
    columns = rows if banded else columns
    width = 8 * -(-max(dim, value_dim) // 8)
    q = _moved(q, offset, rows, width)
    k = _moved(k, 0, columns, width)
    v = _moved(v, 0, columns, width)

    options: dict[str, Any] = {"is_causal": banded}
    if visibility.left is not None:
        options["local_window_size"] = (visibility.left, 0)
    key_ends = jnp.full((batch,), keys, jnp.int32)
    if visibility.end is not None:  # The last query's end is the furthest.
        key_ends = jnp.clip(visibility.end[:, 0, -1, 0], 0, key_ends)
    # cuDNN leaves the results for padding undefined, so a query that sees no key becomes padding.
    reach = rows if visibility.left is None else visibility.left
    query_ends = jnp.where(key_ends > 0, jnp.minimum(key_ends + reach, rows), 0)
    ends_early = visibility.has_lengths or (visibility.end is not None and not banded)
    by_batch = {}
    if ends_early or (offset + queries if banded else columns) > keys:
        q, k, v = _before(q, query_ends), _before(k, key_ends), _before(v, key_ends)
        ends = (jnp.clip(query_ends, 1, rows), jnp.clip(key_ends, 1, columns))
        q, k, v, *tied = derivatives.varying_together([q, k, v, *ends], integers=True)
        by_batch = dict(zip(("query_seq_lengths", "key_value_seq_lengths"), tied, strict=True))
    if visibility.key_segments is not None:
        mask = _segment_mask(visibility, offset, (batch, 1, rows, columns), keys)
        *_, by_batch["mask"] = derivatives.varying_together(
            [q, mask.astype(jnp.int8)], integers=True
        )
        by_batch["mask"] = by_batch["mask"] > 0
    output = cudnn_mesh.call(functools.partial(kernel, **options), q, k, v, by_batch, split)
    output = _before(output, query_ends).swapaxes(1, 2)
    output = _moved(output, -offset, queries, value_dim).swapaxes(1, 2)
    if visibility.key_segments is None or keys > visibility.key_positions.shape[3]:
        return output
    # A query with no key of its segment has had all its keys' scores lowered alike.
    return jnp.where(visibility.where().any(3, keepdims=True), output, 0)


def _segment_mask(visibility: Visibility, offset: int, shape: tuple[int, ...], keys: int) -> Array:
    """Whether each padded query and key share a segment. Every query sees a sink, if one leads."""
    same: Any = visibility.query_segments == visibility.key_segments
    sinks = keys - same.shape[3]
    rows = min(max(offset, -same.shape[2]), shape[2])
    edges = [(0, 0), (0, 0), (rows, shape[2] - same.shape[2] - rows), (sinks, shape[3] - keys)]
    return jnp.broadcast_to(jax.lax.pad(same, True, [(*edge, 0) for edge in edges]), shape)


def _moved(x: Array, by: int, length: int, width: int) -> Array:
    """`[batch, heads, n, dim]` as `[batch, length, heads, width]`, with row i at row i + by."""
    before = min(max(by, -x.shape[2]), length)
    edges = [(0, 0), (0, 0), (before, length - x.shape[2] - before), (0, width - x.shape[3])]
    return jax.lax.pad(x, jnp.zeros((), x.dtype), [(*edge, 0) for edge in edges]).swapaxes(1, 2)


def _before(x: Array, ends: Array) -> Array:
    """Zeros from each sequence's end on, in x and in its gradient."""
    return jnp.where(jnp.arange(x.shape[1])[:, None, None] < ends[:, None, None, None], x, 0)


def _refusal(x: jax.ShapeDtypeStruct) -> str | None:
    """What this machine has against such operands. With no GPU here, any may be the target."""
    for device in jax.local_devices():
        if "cuda" in device.client.platform_version and float(device.compute_capability) < 8:
            return f"it needs an Ampere GPU or later, not the {device.device_kind}"
    try:
        jax.eval_shape(kernel, x, x, x)
    except (RuntimeError, ValueError) as error:
        return f'JAX says "{error}"'
    return None
