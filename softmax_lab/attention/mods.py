"""`score_mod` and `mask_mod`: functions of one score, applied to a block of scores at a time.

The interface is that of PyTorch's FlexAttention (Dong et al., 2024):
https://arxiv.org/abs/2412.05496.

A traced function is evaluated one operation at a time, on arrays that are `[batch, heads, queries,
keys]`, with length 1 along any axis that they do not depend on. So `c[i] - c[j]` gathers a row and
a column, and not every pair. Likewise, a function of `i - j` is computed once for each diagonal.
The gradient of a relative bias is then a sum along the diagonals, and not a scatter for each pair.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax.extend.core import Literal
from jaxtyping import Array

from softmax_lab.errors import InputError, require

_INDICES = ("batch", "head", "i", "j")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Mod:
    """A traced function of scalars. The arrays that it closed over are inputs, with gradients."""

    arrays: list[Array]
    jaxpr: Any = dataclasses.field(metadata={"static": True})

    def on_pairs(self, *arguments: Array, distances: Any = None) -> Array:
        """Its value for each entry of the arguments, of which the last two are i and j."""
        is_explicit = any(var.aval.sharding.mesh.explicit_axes for var in self.jaxpr.outvars)
        *_, i, j = arguments

        def apply(equation: Any, inputs: list[Any]) -> list[Any]:
            name, parameters = equation.primitive.name, equation.params
            if name == "jit" or (is_explicit and name == "custom_jvp_call"):
                inner = parameters.get("jaxpr") or parameters["call_jaxpr"]
                return _evaluate(apply, inner.jaxpr, inner.consts, inputs)
            if distances is not None and name == "sub" and {*map(id, inputs)} == {id(i), id(j)}:
                return [Diagonals(distances if inputs[0] is i else -distances)]
            # The mesh's axes were explicit when the function was traced, and are automatic by now.
            unset = {key: None for key in ("sharding", "out_sharding") if key in parameters}
            parameters = equation.primitive.get_bind_params(parameters | unset)
            operation = functools.partial(equation.primitive.bind, **parameters)
            stored = [x.values if isinstance(x, Diagonals) else x for x in inputs]
            varies = [isinstance(x, Diagonals) for x in inputs if _varies_by_pair(x)]
            if varies and all(varies):
                return list(map(Diagonals, jax.tree.leaves(_broadcast(operation, *stored))))
            return jax.tree.leaves(_broadcast(operation, *map(by_pair, inputs)))

        def by_pair(x: Any) -> Array:
            return x.spread(*_block_shape(i, j)) if isinstance(x, Diagonals) else x

        return by_pair(*_evaluate(apply, self.jaxpr, self.arrays, arguments))

    def on_scores(self, scores: Array, batch: Array, head: Array, i: Array, j: Array) -> Array:
        """The new scores. The positions i and j rise by one, and the block may be transposed."""
        (rows, columns), distances = _block_shape(i, j), None
        if not any(map(jax.export.is_symbolic_dim, (rows, columns))) and min(rows, columns) > 1:
            steps = jnp.arange(1 - rows, columns, dtype=i.dtype)
            distances = i[..., :1, :1] - j[..., :1, :1] + (steps if i.shape[2] == 1 else -steps)
            # Past the last real query there may be distances at which the function is NaN.
            distances = jnp.minimum(distances, i[..., -1:, -1:] - j[..., :1, :1])
        new = self.on_pairs(scores, batch, head, i, j, distances=distances)
        return jnp.broadcast_to(new, scores.shape)


@dataclasses.dataclass(frozen=True)
class Diagonals:
    """One value for each diagonal of a block, from its lower left corner to its upper right.

    >>> Diagonals(jnp.arange(4).reshape(1, 1, 1, 4)).spread(2, 3)[0, 0].tolist()
    [[1, 2, 3], [0, 1, 2]]
    """

    values: Array

    def spread(self, rows: int, columns: int) -> Array:
        """The Toeplitz matrix. Copies of w values, read w − 1 to a row, move right in each row."""
        if rows > columns:  # There is a copy for each row, so the shorter side should be the rows.
            return Diagonals(jnp.flip(self.values, 3)).spread(columns, rows).swapaxes(2, 3)
        batch, heads, _, n, *rest = self.values.shape
        w = 1 << n.bit_length()  # A CPU finds an index modulo a power of two much faster.
        longer = jnp.pad(self.values, [(0, 0)] * 3 + [(0, w - n)] + [(0, 0)] * len(rest))
        copies = jnp.broadcast_to(longer, (batch, heads, rows, w, *rest))
        flat = copies.reshape(batch, heads, rows * w, *rest)[:, :, : rows * (w - 1)]
        return flat.reshape(batch, heads, rows, w - 1, *rest)[:, :, :, rows - 1 : n]


def of_scores(score_mod: Callable[..., Any] | None, dtype: Any) -> Mod | None:
    """Traces `(score, batch, head, i, j) -> score`."""
    if score_mod is None:
        return None
    return _traced("score_mod", lambda *one: jnp.asarray(score_mod(*one), dtype), [dtype])


def of_mask(mask_mod: Callable[..., Any] | None) -> Mod | None:
    """Traces `(batch, head, i, j) -> bool`."""
    if mask_mod is None:
        return None
    mod = _traced("mask_mod", lambda *one: jnp.asarray(mask_mod(*one)), [])
    dtype = mod.jaxpr.outvars[0].aval.dtype
    require(dtype == jnp.bool_, f"mask_mod must return a boolean, not {dtype}.")
    return dataclasses.replace(mod, arrays=jax.lax.stop_gradient(mod.arrays))


def is_mod(node: Any) -> bool:
    """Whether a node of a tree is a `Mod`."""
    return isinstance(node, Mod)


def map_pairwise(function: Callable[[Array], Array], tree: Any) -> Any:
    """`jax.tree.map` over the arrays that have the scores' axes. A `Mod`'s arrays stay whole."""
    return jax.tree.map(lambda x: x if is_mod(x) else function(x), tree, is_leaf=is_mod)


def _traced(name: str, function: Callable[..., Array], dtypes: list[Any]) -> Mod:
    scalars = [jax.ShapeDtypeStruct((), dtype) for dtype in dtypes + [jnp.int32] * len(_INDICES)]
    try:
        closed = jax.make_jaxpr(function)(*scalars)
    except (jax.errors.TracerArrayConversionError, jax.errors.ConcretizationTypeError) as error:
        raise InputError(
            f"{name} is traced. Index JAX arrays, not NumPy's, and write jnp.where, & and | in "
            "place of if, and, or."
        ) from error
    shape = closed.out_avals[0].shape
    require(shape == (), f"{name} is written for one score, but returned the shape {shape}.")
    return Mod(list(map(jnp.asarray, closed.consts)), closed.jaxpr)


def _evaluate(apply: Any, jaxpr: Any, constants: Any, arguments: Any) -> list[Any]:
    """`jax.core.eval_jaxpr`, with `apply(equation, inputs)` in place of each operation."""
    values = dict(zip(jaxpr.invars, arguments, strict=True))
    values |= {var: _for_all_pairs(x) for var, x in zip(jaxpr.constvars, constants, strict=True)}

    def read(var: Any) -> Any:
        if isinstance(var, Literal):
            return _for_all_pairs(jnp.asarray(var.val, cast(Any, var.aval).dtype))
        return values[var]

    for equation in jaxpr.eqns:
        results = apply(equation, list(map(read, equation.invars)))
        values |= zip(equation.outvars, results, strict=True)
    return list(map(read, jaxpr.outvars))


def _for_all_pairs(value: Any) -> Array:
    return jnp.expand_dims(value, range(4))


def _varies_by_pair(x: Any) -> bool:
    return isinstance(x, Diagonals) or x.shape[2:4] != (1, 1)


def _block_shape(i: Array, j: Array) -> tuple[Any, ...]:
    return jnp.broadcast_shapes(i.shape[2:], j.shape[2:])


def _broadcast(function: Callable[..., Any], *arrays: Array, axes: int = 4) -> Any:
    """`function` of each entry along the first axes, with one `vmap` for each axis that varies."""
    if not axes:
        return function(*arrays)
    mapped = tuple(None if x.shape[0] == 1 else 0 for x in arrays)
    rest = [x[0] if axis is None else x for x, axis in zip(arrays, mapped, strict=True)]
    inner = functools.partial(_broadcast, function, axes=axes - 1)
    if 0 in mapped:
        return jax.vmap(inner, mapped)(*rest)
    return jax.tree.map(lambda x: x[None], inner(*rest))
