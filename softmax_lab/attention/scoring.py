"""From queries and keys to weights: the checks, the scaling, the product and the normaliser."""

import dataclasses
import functools
import inspect
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from softmax_lab.attention import counting, normalizers
from softmax_lab.attention.scalings import per_head
from softmax_lab.attention.visibility import Visibility, from_options
from softmax_lab.errors import require

Pairwise = Float[Array, "batch heads queries keys"]

FAR_BELOW = 1e4
"""A score this far under the largest gets no weight from an exponential, yet has finite powers."""


class Queries(NamedTuple):
    """The scaled queries, `[batch, heads, queries, dim]`, and two columns that go with them.

    Attributes:
        q: The scaled queries, over their `factor`.
        factor: In half precision, the part of the scaling that is applied after the product.
        shift: Each query's largest bias. Taking it out first keeps the digits of q·k.
    """

    q: Array
    factor: Array | None
    shift: Array | None


class Operands(NamedTuple):
    """What a kernel is given. Keys and values are `[batch, key_heads, keys, dim]`."""

    queries: Queries
    visibility: Visibility
    k: Array
    v: Array


def prepare(
    q: ArrayLike, k: ArrayLike, v: ArrayLike, scaling: functools.partial[Any], **options: Any
) -> tuple[Operands, Array | None]:
    """The operands, and for each query 0, or NaN if it meets a NaN or an ∞ in q, k or v.

    A weight of 0 would not stop such numbers, since 0 · NaN is NaN. So where keys can be hidden,
    the operands have zeros in their place, and the caller adds the NaNs to the kernel's result.
    """
    dtype = jnp.result_type(q, k, v, float)
    q, k, v = (jnp.asarray(x, dtype) for x in (q, k, v))
    _check_shapes(q, k, v)
    (batch, queries, heads, _), keys = q.shape, k.shape[1]
    visibility = from_options((batch, heads, queries, keys), **options)
    if not visibility.hides_keys:
        q, factor, k = _scale(scaling, q, k, jnp.full((1, 1, 1, 1), keys, jnp.int32))
        return _heads_first(Queries(q, factor, None), visibility, k, v), None

    bad_q, bad_k, bad_v = (~jnp.isfinite(x).all(-1, keepdims=True) for x in (q, k, v))
    bad_keys = jnp.repeat((bad_k | bad_v)[..., 0], heads // k.shape[2], 2)
    seen = counting.survey(visibility, bad_keys.swapaxes(1, 2))
    visible = seen.n.swapaxes(1, 2)
    q = _zeroed(q, bad_q | (visible == 0))
    q, factor, k = _scale(scaling, q, _zeroed(k, bad_k), visible)
    shift = None if seen.top_bias is None else seen.top_bias.astype(wide(dtype))
    operands = _heads_first(Queries(q, factor, None), visibility, k, _zeroed(v, bad_v))
    spoilt = seen.flagged | (bad_q.swapaxes(1, 2) & (seen.n > 0))
    return (
        operands._replace(queries=operands.queries._replace(shift=shift)),
        jnp.where(spoilt, jnp.nan, 0).astype(dtype),
    )


def wide(dtype: Any) -> Any:
    """The type of scores and sums: at least float32."""
    return jnp.promote_types(dtype, jnp.float32)


def grouped_product(left: Array, right: Array, precision: Any = None, *, axis: int = 2) -> Array:
    """left @ right for each head, or left @ rightᵀ with `axis=3`, summed in at least float32.

    Both are `[batch, heads, rows, columns]`. Several heads on the left may share one on the right.
    """
    (batch, heads, rows, inner), groups = left.shape, right.shape[1]
    left = left.reshape(batch, groups, heads // groups * rows, inner)
    axes = (((3,), (axis,)), ((0, 1), (0, 1)))
    result = jax.lax.dot_general(left, right, axes, precision, wide(right.dtype))
    return result.reshape(batch, heads, rows, result.shape[3])


def scores_from(product: Pairwise, queries: Queries, visibility: Visibility) -> Pairwise:
    """The scores, less each row's shift, given q·k."""
    scaled = product if queries.factor is None else product * queries.factor
    return visibility.modified(scaled, queries.shift)


def visible_scores(product: Pairwise, queries: Queries, visibility: Visibility) -> Pairwise:
    """`scores_from`, with −∞ for each hidden key."""
    z = scores_from(product, queries, visibility)
    return jnp.where(visibility.where(), z, -jnp.inf) if visibility.hides_keys else z


def weights(
    queries: Queries,
    visibility: Visibility,
    k: Array,
    normalizer: functools.partial[Array],
    precision: Any = None,
) -> Pairwise:
    """normalizer(q·k + biases) for every pair of these queries and keys."""
    if normalizer.func not in (*normalizers.SHIFT_INVARIANT, normalizers.sink):
        queries = queries._replace(shift=None)  # This normaliser needs the scores' own level.
    product = grouped_product(queries.q, k, precision, axis=3)
    scores = scores_from(product, queries, visibility)
    where = jnp.broadcast_to(visibility.where(), scores.shape)
    if normalizer.func not in normalizers.BUILT_IN:
        return _outside_weights(normalizer, scores, where, visibility.hides_keys)
    if not visibility.hides_keys:
        return normalizer(scores)
    if normalizer.func is normalizers.sink and queries.shift is not None:
        logit = sink_logit(normalizer, scores) - queries.shift
        p = normalizers.softmax_with_sink(jnp.where(where, scores, -jnp.inf), logit)
    else:
        p = normalizer(scores, where=where)
    return _constant_outside(p, where)


def log_sum_exp(
    queries: Queries,
    visibility: Visibility,
    k: Array,
    normalizer: functools.partial[Array],
    precision: Any = None,
) -> Float[Array, "batch heads queries 1"]:
    """The log of the denominator of `softmax` or `sink`: −∞ where it is empty."""
    z = visible_scores(grouped_product(queries.q, k, precision, axis=3), queries, visibility)
    shift = 0 if queries.shift is None else queries.shift
    if normalizer.func is normalizers.sink:
        z = jnp.concat([z, jnp.zeros_like(z[..., :1]) + sink_logit(normalizer, z) - shift], axis=-1)
    is_empty = jnp.all(z == -jnp.inf, -1, keepdims=True)
    total = jax.nn.logsumexp(jnp.where(is_empty, 0, z), -1, keepdims=True)
    return jnp.where(is_empty, -jnp.inf, total + shift)


def with_cap_on_scores(
    operands: Operands, normalizer: functools.partial[Array]
) -> tuple[Operands, functools.partial[Array]]:
    """Rewrites `soft_cap` as `softmax` of capped scores, so that no kernel need know of it."""
    if normalizer.func is not normalizers.soft_cap:
        return operands, normalizer
    cap = float(inspect.signature(normalizer).parameters["cap"].default)
    queries = operands.queries._replace(shift=None)
    visibility = dataclasses.replace(operands.visibility, cap=cap)
    softmax = functools.partial(normalizers.softmax)
    return Operands(queries, visibility, operands.k, operands.v), softmax


def sink_logit(sink: functools.partial[Array], like: Array) -> Array:
    """The logit bound to `sink`, shaped to broadcast against `[batch, heads, queries, 1]`."""
    logit = inspect.signature(sink).parameters["logit"].default
    return per_head(logit, like, axis=-3, name="sink's logit")


def _outside_weights(
    normalizer: functools.partial[Array], scores: Array, where: Array, hides_keys: bool
) -> Array:
    """Calls a user's normaliser, which is not told the hidden scores and so cannot leak them.

    −∞ in their place would make NaN of a normaliser that multiplies by `where`.
    """
    parameters = inspect.signature(normalizer).parameters
    require(
        "where" in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values()),
        "A normalizer must take `where`, which is True for the keys that a query sees.",
    )
    shown = where
    if hides_keys:
        # A row without keys, such as padding, would make NaN of a normaliser's own gradients.
        is_empty = ~where.any(-1, keepdims=True)
        shown = where | is_empty
        top = jax.lax.stop_gradient(scores).max(-1, keepdims=True, where=where, initial=-jnp.inf)
        filler = jnp.where(top == -jnp.inf, 0, 2 * jnp.minimum(top, 0)) - FAR_BELOW
        filler = jnp.where(is_empty, 0, filler)
        scores = jnp.where(where, scores, jnp.maximum(filler, jnp.finfo(scores.dtype).min))
    p = normalizer(scores, where=shown)
    require(
        jnp.shape(p) == scores.shape,
        f"A normalizer must return a weight for each score, {scores.shape}, not {jnp.shape(p)}.",
    )
    return jnp.where(where, p, 0)


@jax.custom_jvp
def _constant_outside(p: Array, where: Array) -> Array:
    """Stops the gradient of hidden weights, which a huge unseen value would make infinite."""
    return p


_constant_outside.defjvps(lambda tangent, _, __, where: jnp.where(where, tangent, 0), None)


@jax.custom_jvp
def _zeroed(x: Array, where: Array) -> Array:
    """x with zeros in places. An unseen place gets a gradient of 0 anyway, so none is masked."""
    return jnp.where(where, 0, x)


_zeroed.defjvps(lambda tangent, *_: tangent, None)


def _check_shapes(q: Array, k: Array, v: Array) -> None:
    require(
        q.ndim == k.ndim == 4 and (q.shape[0], q.shape[3]) == (k.shape[0], k.shape[3]),
        "q and k must be [batch, length, heads, dim], with the same batch and dim; "
        f"their shapes are {q.shape} and {k.shape}.",
    )
    require(
        k.shape[2] != 0 and q.shape[2] % k.shape[2] == 0,
        f"The heads of q ({q.shape[2]}) must be a multiple of the heads of k ({k.shape[2]}).",
    )
    require(k.shape[1] != 0, "k must hold at least one key; hide unwanted keys with the mask.")
    require(
        v.shape[:-1] == k.shape[:-1],
        f"v must be shaped like k but for its last axis; they are {v.shape} and {k.shape}.",
    )


def _scale(
    scaling: functools.partial[Any], q: Array, k: Array, visible: Array
) -> tuple[Array, Array | None, Array]:
    """Applies a scaling in at least float32. Returns q, the factor that it still lacks, and k.

    Rounding a scaled query to bfloat16 would move a score of 20 by up to 0.08, and its weight by
    8%. Most scalings multiply a query by one number, and without that number it rounds exactly.
    """
    given, key = q.astype(wide(q.dtype)), k
    if "key" in inspect.signature(scaling).parameters:
        query, key = scaling(given, visible, key=k.astype(given.dtype))
    else:
        query = scaling(given, visible)
    require(
        query.shape[:-1] == q.shape[:-1] and key.shape == (*k.shape[:-1], query.shape[-1]),
        f"A scaling must keep the shapes of q and k, {q.shape} and {k.shape}; "
        f"it returned {query.shape} and {key.shape}.",
    )
    if given.dtype == q.dtype:
        return query.astype(q.dtype), None, key.astype(k.dtype)
    before, after = (jnp.abs(x).max(-1, keepdims=True) for x in (given, query))
    factor = jax.lax.stop_gradient(jnp.where((before > 0) & (after > 0), after / before, 1))
    return (query / factor).astype(q.dtype), factor, key.astype(k.dtype)


def _heads_first(queries: Queries, visibility: Visibility, k: Array, v: Array) -> Operands:
    queries, k, v = jax.tree.map(lambda x: x.swapaxes(1, 2), (queries, k, v))
    return Operands(queries, visibility, k, v)
