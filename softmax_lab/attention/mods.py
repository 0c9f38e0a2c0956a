"""`score_mod` and `mask_mod`: functions of one score, applied to a block of scores at a time.

The interface is that of PyTorch's FlexAttention (Dong et al., 2024):
https://arxiv.org/abs/2412.05496.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from softmax_lab.errors import InputError, require

_INDICES = ("batch", "head", "i", "j")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Mod:
    """A traced function of scalars. The arrays that it closed over are inputs, with gradients."""

    arrays: list[Array]
    jaxpr: Any = dataclasses.field(metadata={"static": True})

    def __call__(self, *arguments: Array) -> Array:
        """Its value for each entry of arguments with four axes, which broadcast together."""
        read = {id(var) for each in self.jaxpr.eqns for var in each.invars}
        read |= set(map(id, self.jaxpr.outvars))
        # The result then has length 1 along an axis that the function ignores, such as the heads.
        used = (
            x if id(var) in read else x[:1, :1, :1, :1]
            for var, x in zip(self.jaxpr.invars, arguments, strict=True)
        )
        is_explicit = any(var.aval.sharding.mesh.explicit_axes for var in self.jaxpr.outvars)
        evaluate: Any = _without_shardings if is_explicit else jax.core.eval_jaxpr
        return _broadcast(lambda *one: evaluate(self.jaxpr, self.arrays, *one)[0], *used)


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


def _without_shardings(jaxpr: Any, arrays: Any, *arguments: Any) -> list[Any]:
    """`eval_jaxpr` for a function that was traced on explicit axes, now made automatic."""
    values = dict(
        zip(map(id, (*jaxpr.constvars, *jaxpr.invars)), (*arrays, *arguments), strict=True)
    )

    def read(var: Any) -> Any:
        return var.val if hasattr(var, "val") else values[id(var)]

    for each in jaxpr.eqns:
        inputs, params = list(map(read, each.invars)), each.params
        if each.primitive.name in ("jit", "custom_jvp_call"):
            inner = params.get("jaxpr") or params["call_jaxpr"]
            results = _without_shardings(inner.jaxpr, inner.consts, *inputs)
        else:
            unset = {name: None for name in ("sharding", "out_sharding") if name in params}
            results = jax.tree.leaves(each.primitive.bind(*inputs, **params | unset))
        values |= dict(zip(map(id, each.outvars), results, strict=True))
    return list(map(read, jaxpr.outvars))


def _broadcast(function: Callable[..., Array], *arrays: Array) -> Array:
    """One `vmap` for each axis. So `c[i] - c[j]` gathers a row and a column, not every pair."""
    if not arrays[0].ndim:
        return function(*arrays)
    axes = tuple(None if x.shape[0] == 1 else 0 for x in arrays)
    rest = [x[0] if axis is None else x for x, axis in zip(arrays, axes, strict=True)]
    inner = functools.partial(_broadcast, function)
    return jax.vmap(inner, axes)(*rest) if 0 in axes else inner(*rest)[None]
