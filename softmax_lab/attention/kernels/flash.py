"""Softmax attention, block by block, with a sink if asked.

The passes are those of FlashAttention-2 (Dao, 2023): https://arxiv.org/abs/2307.08691.
The forward pass keeps each row's largest score m and its sum l = Σ e^(z − m). From those, the
backward pass computes each block's weights again.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from softmax_lab import meshes, online_softmax
from softmax_lab.attention import normalizers, scoring, strips
from softmax_lab.attention.kernels import blocks, cutting, derivatives, rows
from softmax_lab.attention.kernels.blocks import BlockShape, Schedule
from softmax_lab.attention.mods import map_pairwise
from softmax_lab.attention.scoring import Operands, grouped_product, visible_scores
from softmax_lab.attention.visibility import Visibility, is_symbolic

NORMALIZERS = (normalizers.softmax, normalizers.sink)


class WithSink(NamedTuple):
    """The operands, and the sink's logit for each head if there is one."""

    operands: Operands
    logit: Array | None

    @classmethod
    def of(cls, operands: Operands, normalizer: functools.partial[Array]) -> Any:
        """Takes the logit out of the normaliser, so that it is an input with a gradient."""
        if normalizer.func is not normalizers.sink:
            return cls(operands, None)
        like = operands.queries.q.astype(scoring.wide(operands.v.dtype))
        return cls(operands, scoring.sink_logit(normalizer, like).reshape(-1))

    def by_rows(self, **options: Any) -> Array:
        """The same attention in a form that JAX can differentiate."""
        normalizer = functools.partial(normalizers.softmax)
        if self.logit is not None:
            normalizer = functools.partial(normalizers.sink, logit=self.logit)
        return rows.attend(self.operands, normalizer, staged=False, **options)


def serves(operands: Operands, normalizer: functools.partial[Array]) -> bool:
    """Whether this kernel can compute the call, and is the fastest way."""
    shape = cutting.shape_of(operands)
    return (
        normalizer.func in NORMALIZERS
        and not is_symbolic(*shape)
        and shape.batch > 0
        and not strips.fits_whole(shape.queries, shape.keys)
    )


def attend(
    operands: Operands, normalizer: functools.partial[Array], precision: Any, with_lse: bool
) -> Float[Array, "batch heads queries value_dim"]:
    """weights · v, in at least float32. `with_lse` is as in `rows.attend`."""
    shape, visibility = cutting.shape_of(operands), operands.visibility
    on_cpu = on_accelerator = blocks.for_accelerator(shape, visibility)
    mesh = meshes.mesh_of(operands)
    # A loop over the batch or the heads would gather them, if devices split them.
    if all(size == 1 or axis in mesh.manual_axes for axis, size in mesh.shape.items()):
        on_cpu = blocks.for_cpu(shape, operands.k.shape[1], visibility)
    schedules = (on_cpu, on_accelerator)
    return _attend(WithSink.of(operands, normalizer), schedules, precision, with_lse)


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _attend(
    inputs: WithSink, schedules: tuple[Schedule, Schedule], precision: Any, with_lse: bool
) -> Array:
    plain = functools.partial(WithSink.by_rows, precision=precision, with_lse=with_lse)

    def by_platform(one_pass: Any, *arguments: Any) -> Any:
        cpu, accelerator = (functools.partial(one_pass, s, precision, with_lse) for s in schedules)
        return jax.lax.platform_dependent(*arguments, cpu=cpu, default=accelerator)

    forward, backward = (functools.partial(by_platform, each) for each in (_forward, _backward))
    return derivatives.with_fast_passes(plain, forward, backward, inputs)


def _forward(
    schedule: Schedule, precision: Any, with_lse: bool, inputs: WithSink
) -> tuple[Array, tuple[Array, Array]]:
    """The output, and each row's m and ln l. Their sum would lose ln l beside a large m."""
    operands = cutting.padded(inputs.operands, schedule)

    # m and l share an array. Apart, XLA would copy all of m for each block, to keep its old value.
    def visit(state: tuple[Array, Array], start: BlockShape) -> tuple[Array, Array]:
        queries, visibility, k, v = cutting.block(operands, start, schedule.block)
        z = visible_scores(grouped_product(queries.q, k, precision, axis=3), queries, visibility)
        statistics, output = cutting.rows(state, start, schedule.block)
        old_top, total = jnp.split(statistics, 2, -1)
        top, decay = online_softmax.raised(old_top, z.max(-1, keepdims=True))
        exponentials = jnp.exp(z - top)
        total = decay * total + exponentials.sum(-1, keepdims=True)
        output = decay * output + grouped_product(exponentials.astype(v.dtype), v, precision)
        return cutting.put(
            state, (jnp.concat([top, total], axis=-1), output), start._replace(keys=0)
        )

    # A sink is a key that comes before all others, with a value of zero.
    column = jnp.zeros_like(operands.queries.q[..., :1], scoring.wide(operands.v.dtype))
    top = _sink_scores(inputs.logit, operands.queries.shift, column)
    statistics = jnp.concat([top, column + (inputs.logit is not None)], axis=-1)
    output = jnp.broadcast_to(column, (*column.shape[:3], operands.v.shape[3]))
    shape = cutting.shape_of(operands)
    state = blocks.loop(visit, (statistics, output), schedule, shape, operands.visibility)
    statistics, output = (x[:, :, : inputs.operands.queries.q.shape[2]] for x in state)
    top, total = jnp.split(statistics, 2, -1)
    shift = inputs.operands.queries.shift
    lse = top + jnp.log(total) + (0 if shift is None else shift)
    total = jnp.where(total == 0, 1, total)
    output *= 1 / total
    return jnp.concat([output, lse], axis=-1) if with_lse else output, (top, jnp.log(total))


def _backward(
    schedule: Schedule,
    precision: Any,
    with_lse: bool,
    inputs: WithSink,
    output: Array,
    row_statistics: tuple[Array, Array],
    d_output: Array,
) -> WithSink:
    """dz = p · (do·v − do·o + d_lse), dq = dz k, dk = dzᵀ q and dv = pᵀ do.

    Each block is held as `[keys, queries]`. Then only one of the five products has a transposed
    left operand, which is slow on a CPU.
    """
    operands, dtype = cutting.padded(inputs.operands, schedule), inputs.operands.v.dtype
    shape = cutting.shape_of(operands)
    group = shape.heads // operands.k.shape[1]
    d_lse = jnp.zeros((1,) * 4, output.dtype)
    if with_lse:
        output, d_output, d_lse = output[..., :-1], d_output[..., :-1], d_output[..., -1:]
    mean_d_weight = _row_products(d_output, output) - d_lse
    per_row = (*row_statistics, mean_d_weight, d_lse, d_output.astype(dtype))
    per_row = cutting.pad(per_row, 2, schedule.block.queries)
    times = functools.partial(grouped_product, precision=precision)

    def visit(gradients: tuple[Any, ...], start: BlockShape) -> tuple[Any, ...]:
        queries, visibility, k, v = cutting.block(operands, start, schedule.block)
        *columns, do = cutting.rows(per_row, start, schedule.block)
        q, (batch, key_heads, keys, _) = queries.q, k.shape
        k, v = (jnp.repeat(x, q.shape[1] // key_heads, 1) for x in (k, v))
        top, log_total, mean_d_weight, d_lse = _transposed(columns)

        def scores(product: Array, biases: dict[str, Any]) -> Array:
            with_biases = _with_biases(visibility, biases)
            return visible_scores(product, _transposed(queries), _transposed(with_biases))

        z, pullback = jax.vjp(scores, times(k, q, axis=3), _biases(visibility))
        p = jnp.exp(z - top - log_total)
        d_weights = times(v, do, axis=3)
        # At a weight that rounds to 1, the difference is smaller than its own rounding error.
        d_product, d_biases = pullback(
            jnp.where(p == 1, d_lse if with_lse else 0, p * (d_weights - mean_d_weight))
        )
        dq = _over_keys(d_product.astype(dtype), k, schedule, precision)
        dk, dv = (
            times(pairs.astype(dtype), x).reshape(batch, key_heads, -1, keys, x.shape[3]).sum(2)
            for pairs, x in ((d_product, q), (p, do))
        )
        return (
            cutting.add(gradients[0], dq, start._replace(keys=0)),
            cutting.add(gradients[1], (dk, dv), (start.batch, start.heads // group, start.keys, 0)),
            cutting.add(gradients[2], d_biases, start),
        )

    zeros = jax.tree.map(
        lambda x: jnp.zeros_like(x, output.dtype),
        (operands.queries.q, (operands.k, operands.v), _biases(operands.visibility)),
    )
    dq, (dk, dv), d_biases = blocks.loop(visit, zeros, schedule, shape, operands.visibility)
    d_logit = None
    if inputs.logit is not None:
        top, log_total = row_statistics
        shift = inputs.operands.queries.shift
        z, pullback = jax.vjp(lambda logit: _sink_scores(logit, shift, top), inputs.logit)
        (d_logit,) = pullback(-jnp.exp(z - top - log_total) * mean_d_weight)
    d_visibility = _with_biases(inputs.operands.visibility, d_biases)
    return jax.tree.map(
        lambda padded, x: padded[tuple(map(slice, x.shape))].astype(x.dtype),
        WithSink(Operands(operands.queries._replace(q=dq), d_visibility, dk, dv), d_logit),
        inputs,
    )


def _over_keys(pairs: Array, k: Array, schedule: Schedule, precision: Any) -> Array:
    """pairsᵀ k. For a large block on a CPU, it is faster to transpose k and the result instead."""
    if schedule.reads_data and schedule.lanes == 1:
        barrier = jax.lax.optimization_barrier  # XLA would undo the transposes.
        return barrier(grouped_product(barrier(k.mT), pairs, precision)).mT
    axes = (((2,), (2,)), ((0, 1), (0, 1)))
    return jax.lax.dot_general(pairs, k, axes, precision, scoring.wide(k.dtype))


def _row_products(a: Array, b: Array) -> Array:
    """Σ a · b along the last axis. On a CPU, XLA takes 15 times as long if another axis has length
    1, so such axes are dropped, behind a barrier that keeps it from restoring them.
    """
    shape = (*(n for n in a.shape[:3] if n != 1), a.shape[3])
    left, right = jax.lax.optimization_barrier((a.reshape(shape), b.reshape(shape)))
    return jax.lax.optimization_barrier(jnp.sum(left * right, -1)).reshape(*a.shape[:3], 1)


def _transposed(tree: Any) -> Any:
    return map_pairwise(jnp.matrix_transpose, tree)


def _sink_scores(logit: Array | None, shift: Array | None, like: Array) -> Array:
    """The sink's score in each row; without a sink, the lowest finite number."""
    z = jnp.zeros_like(like) + (-jnp.inf if logit is None else logit[:, None, None])
    return normalizers.finite(z if shift is None or logit is None else z - shift)


def _biases(visibility: Visibility) -> dict[str, Any]:
    """What has a gradient, by name. Each of `score_mod`'s arrays lies along the last axis."""
    fields = {"bias": visibility.bias, "slopes": visibility.slopes}
    for index, array in enumerate(visibility.score_mod.arrays if visibility.score_mod else ()):
        fields[str(index)] = array.reshape(1, 1, 1, -1)
    return {
        name: x.astype(scoring.wide(x.dtype))
        for name, x in fields.items()
        if x is not None and jnp.issubdtype(x.dtype, jnp.floating)
    }


def _with_biases(visibility: Visibility, biases: dict[str, Any]) -> Visibility:
    """The inverse of `_biases`."""
    fields = {name: x for name, x in biases.items() if not name.isdigit()}
    if mod := visibility.score_mod:
        arrays = [
            biases.get(str(index), x).reshape(x.shape).astype(x.dtype)
            for index, x in enumerate(mod.arrays)
        ]
        fields["score_mod"] = dataclasses.replace(mod, arrays=arrays)
    return dataclasses.replace(visibility, **fields)
