"""Dot-product attention with any scaling and normaliser, and the choice of its kernel."""

import functools
from typing import Any

import jax
from jax.sharding import PartitionSpec
from jaxtyping import Array, ArrayLike, Float

from softmax_lab import meshes
from softmax_lab.attention import scoring
from softmax_lab.attention.kernels import cudnn, flash, rows
from softmax_lab.attention.normalizers import NORMALIZERS
from softmax_lab.attention.scalings import SCALINGS
from softmax_lab.attention.visibility import Numbers, Window
from softmax_lab.errors import InputError, unknown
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
    implementation: str | None = None,
) -> Float[Array, "batch queries heads value_dim"]:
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
        implementation: "xla" or "cudnn". None takes cuDNN where it serves.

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
    **arguments: Any,
) -> Array:
    """`attend`, with the options that Flax adds."""

    def output(
        operands: scoring.Operands, normalizer: functools.partial[Array], nans: Array | None
    ) -> Array:
        result = _by_best_kernel(operands, normalizer, implementation, dropout, precision)
        return (result if nans is None else result + nans).astype(operands.v.dtype).swapaxes(1, 2)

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
        split = PartitionSpec(*(None if axis is None else spec[axis] for axis in axes))
        return jax.tree.map(lambda _: split, results)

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
) -> Array:
    def by_xla(operands: scoring.Operands) -> Array:
        if dropout is None and flash.serves(operands, normalizer):
            return flash.attend(operands, normalizer, precision)
        return rows.attend(operands, normalizer, dropout=dropout, precision=precision)

    if implementation == "xla":
        return by_xla(operands)
    if dropout is None and precision is None:
        obstacle = cudnn.obstacle(operands, normalizer)
    else:
        obstacle = "it takes neither dropout nor a precision"
    if implementation == "cudnn":
        if obstacle:
            raise InputError(f'cuDNN cannot serve this call: {obstacle}. Use implementation="xla".')
        return cudnn.attend(operands)
    if obstacle or not cudnn.pays(operands):
        return by_xla(operands)
    return jax.lax.platform_dependent(operands, cuda=cudnn.attend, default=by_xla)
