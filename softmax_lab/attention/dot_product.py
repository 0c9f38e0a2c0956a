"""Dot-product attention with any scaling and normaliser, and the choice of its kernel."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jaxtyping import Array, ArrayLike, Float

from softmax_lab import meshes
from softmax_lab.attention import mods, scoring
from softmax_lab.attention.kernels import cudnn, flash, rows
from softmax_lab.attention.normalizers import NORMALIZERS
from softmax_lab.attention.scalings import SCALINGS
from softmax_lab.attention.visibility import Numbers, Window, sides
from softmax_lab.errors import InputError, require, unknown
from softmax_lab.variants import Variant


def attend(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    *,
    scaling: Variant[Any] = "sqrt_d",
    normalizer: Variant[Array] = "softmax",
    mask: Numbers | None = None,
    bias: Numbers | None = None,
    causal: bool = False,
    window: Window | None = None,
    segment_ids: Numbers | None = None,
    key_lengths: Numbers | None = None,
    query_offset: Numbers | None = None,
    alibi_slopes: Numbers | None = None,
    score_mod: Callable[..., Any] | None = None,
    mask_mod: Callable[..., Any] | None = None,
    implementation: str | None = None,
    return_lse: bool = False,
) -> Any:
    """normalizer(scaling(q)·k + bias) · v. Memory grows with the length, not with its square.

    A query sees the keys that every option leaves visible, and the scaling's n counts those. What
    it does not see cannot change its output, even a NaN. If it sees no key, it returns zeros.

    Args:
        q: `[batch, queries, heads, dim]`.
        k: `[batch, keys, key_heads, dim]`. With fewer heads than q, each serves a group of
            consecutive query heads.
        v: `[batch, keys, key_heads, value_dim]`.
        scaling: A call string or a function; see `scaling_names()`.
        normalizer: A call string or a function; see `normalizer_names()`.
        mask: True where a query sees a key; broadcasts to `[batch, heads, queries, keys]`.
        bias: Added to the scores after scaling; broadcasts like the mask. −10⁹ or less, or
            its type's lowest number, hides a key.
        causal: Hides the keys after a query's position.
        window: `(left, right)`, the keys seen on each side of a query's position. None leaves a
            side open, and one number stands for both.
        segment_ids: `[batch, length]`, or a pair of such arrays for queries and keys. A query sees
            its own segment.
        key_lengths: `[batch]`. Keys from here on are padding, or empty cache.
        query_offset: The first query's position among the keys: a number or `[batch]`, which may be
            traced. By default it is keys − queries, which puts the last query at the last key.
        alibi_slopes: `[heads]`. Adds −slope · distance, after scaling.
        score_mod: `(score, batch, head, i, j) -> score`, written for one score. It comes after the
            scaling, and before the bias and ALiBi. `i` is the query's position among the keys, and
            `head` counts query heads. Arrays that it closes over get their gradients.
        mask_mod: `(batch, head, i, j) -> bool`, whether query i sees key j.
        return_lse: Also returns the log of each softmax's denominator, `[batch, queries, heads]`.
        implementation: "xla" or "cudnn". None takes cuDNN where it can.

    Returns:
        `[batch, queries, heads, value_dim]` or, with `return_lse`, a pair.

    >>> import jax.numpy as jnp
    >>> q = k = jnp.zeros((1, 4, 1, 8))
    >>> v = jnp.arange(4.0).reshape(1, 4, 1, 1)
    >>> attend(q, k, v, causal=True, window=(1, 0)).ravel().tolist()
    [0.0, 0.5, 1.5, 2.5]
    """
    return attend_with_dropout(**locals())


def weights(
    q: ArrayLike,
    k: ArrayLike,
    *,
    scaling: Variant[Any] = "sqrt_d",
    normalizer: Variant[Array] = "softmax",
    mask: Numbers | None = None,
    bias: Numbers | None = None,
    causal: bool = False,
    window: Window | None = None,
    segment_ids: Numbers | None = None,
    key_lengths: Numbers | None = None,
    query_offset: Numbers | None = None,
    alibi_slopes: Numbers | None = None,
    score_mod: Callable[..., Any] | None = None,
    mask_mod: Callable[..., Any] | None = None,
    implementation: str | None = None,
) -> Float[Array, "batch heads queries keys"]:
    """The weights that `attend` gives the values, in at least float32. It builds them all at once.

    >>> import jax.numpy as jnp
    >>> q = k = jnp.zeros((1, 3, 1, 8))
    >>> weights(q, k, segment_ids=[[0, 0, 1]])[0, 0].tolist()
    [[0.5, 0.5, 0.0], [0.5, 0.5, 0.0], [0.0, 0.0, 1.0]]
    """
    return on_operands(_weights, (0, 2, 1, None), v=k, **locals())


def attend_with_dropout(
    *,
    implementation: str | None,
    dropout: rows.Dropout | None = None,
    precision: Any = None,
    return_lse: bool = False,
    **arguments: Any,
) -> Any:
    """`attend`, with the options that Flax adds."""

    def output(
        operands: scoring.Operands, normalizer: functools.partial[Array], nans: Array | None
    ) -> Any:
        operands, normalizer = scoring.with_cap_on_scores(operands, normalizer)
        require(
            not return_lse or normalizer.func in flash.NORMALIZERS,
            "return_lse needs the normalizer softmax, soft_cap or sink.",
        )
        options = implementation, dropout, precision, return_lse, split
        result = _by_best_kernel(operands, normalizer, *options)
        result = (result if nans is None else result + nans).swapaxes(1, 2)
        dtype = operands.v.dtype
        return (
            (result[..., :-1].astype(dtype), result[..., -1])
            if return_lse
            else result.astype(dtype)
        )

    split = (
        meshes.spec_of(arguments["q"]) if isinstance(arguments["q"], jax.Array) else PartitionSpec()
    )
    return on_operands(output, (0, 1, 2, None), implementation=implementation, **arguments)


def on_operands(
    function: Any,
    axes: tuple[int | None, ...],
    *,
    q: ArrayLike,
    scaling: Variant[Any],
    normalizer: Variant[Array],
    implementation: str | None,
    **arguments: Any,
) -> Any:
    """`function(operands, normalizer, nans)` for `attend`'s arguments; see `scoring.prepare`.

    On a mesh, the results' axes are split like these `axes` of q.
    """
    check_implementation(implementation)
    scale, normalize = SCALINGS.bind(scaling), NORMALIZERS.bind(normalizer)

    require(
        not getattr(normalize.func, "needs_causality", False)
        or arguments.get("causal")
        or sides(arguments.get("window"))[1] == 0,
        f"The normalizer {getattr(normalize.func, '__name__', '')} needs causality. Pass "
        "causal=True, or use a causal model.",
    )
    dtype = scoring.wide(jnp.result_type(q, arguments["k"], arguments["v"], float))
    arguments["score_mod"] = mods.of_scores(arguments.get("score_mod"), dtype)
    arguments["mask_mod"] = mods.of_mask(arguments.get("mask_mod"))
    # Learnt values are among the variants' options, and must enter a mesh's region as arguments.
    structure: Any
    leaves, structure = jax.tree.flatten((scale.keywords, normalize.keywords, arguments))

    def run(q: ArrayLike, arrays: dict[int, Array]) -> Any:
        of_scaling, of_normalizer, rest = structure.unflatten(
            arrays.get(i, leaf) for i, leaf in enumerate(leaves)
        )
        operands, nans = scoring.prepare(q, scaling=functools.partial(scale, **of_scaling), **rest)
        return function(operands, functools.partial(normalize, **of_normalizer), nans)

    def like_q(results: Any) -> Any:
        spec = meshes.spec_of(q)
        split = [None if axis is None else spec[axis] for axis in axes]
        return jax.tree.map(lambda x: PartitionSpec(*split[: x.ndim]), results)

    arrays = {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, jax.Array)}
    return meshes.with_automatic_axes(run, q, arrays, specs=like_q)


def check_implementation(implementation: str | None) -> None:
    """Refuses a name that is not one of the two."""
    if implementation not in (None, "xla", "cudnn"):
        raise unknown("implementation", str(implementation), ("xla", "cudnn"))


def _weights(
    operands: scoring.Operands, normalizer: functools.partial[Array], nans: Array | None
) -> Array:
    p = scoring.weights(operands.queries, operands.visibility, operands.k, normalizer)
    return p if nans is None else p + nans


def _by_best_kernel(
    operands: scoring.Operands,
    normalizer: functools.partial[Array],
    implementation: str | None,
    dropout: rows.Dropout | None,
    precision: Any,
    with_lse: bool,
    split: PartitionSpec,
) -> Array:
    """`split` is how explicit mesh axes split the caller's queries."""

    def by_xla(operands: scoring.Operands) -> Array:
        if dropout is None and flash.serves(operands, normalizer):
            return flash.attend(operands, normalizer, precision, with_lse)
        return rows.attend(
            operands, normalizer, dropout=dropout, precision=precision, with_lse=with_lse
        )

    def by_cudnn(operands: scoring.Operands) -> Array:
        return cudnn.attend(flash.WithSink.of(operands, normalizer), split)

    if implementation == "xla":
        return by_xla(operands)
    if dropout is None and precision is None and not with_lse:
        obstacle = cudnn.obstacle(operands, normalizer)
    else:
        obstacle = "it takes no dropout, precision or return_lse"
    if implementation == "cudnn":
        if obstacle:
            raise InputError(
                f'cuDNN does not support this call: {obstacle}. Use implementation="xla".'
            )
        return by_cudnn(operands)
    if obstacle or not cudnn.pays(operands):
        return by_xla(operands)
    return jax.lax.platform_dependent(operands, cuda=by_cudnn, default=by_xla)
