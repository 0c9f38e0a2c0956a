"""Calls cuDNN on several devices.

JAX gives each device's cuDNN whatever part of each operand happens to lie there. So sequences must
be kept whole, and the other operands must be split as the queries are.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.extend
import jax.numpy as jnp
from jax.interpreters import ad, batching, mlir
from jax.sharding import AbstractMesh, PartitionSpec
from jaxtyping import Array

from softmax_lab import meshes

Kernel = Callable[..., Array]
HEAD_AXES = ("model", "tensor", "tp", "heads")
"""The usual names of a mesh axis that splits the heads."""


def call(
    kernel: Kernel, q: Array, k: Array, v: Array, by_batch: dict[str, Array], split: PartitionSpec
) -> Array:
    """`kernel(q, k, v, **by_batch)`, on `[batch, length, heads, dim]`.

    `split` is how explicit axes split the caller's queries, if any do.
    """
    mesh = meshes.mesh_of(q)
    if mesh.empty:
        return _without_a_mesh(kernel, q, k, v, by_batch)
    if not mesh.auto_axes:
        return kernel(q, k, v, **by_batch)
    head_axes = jax.tree.leaves(tuple(split)[2:3]) if any(split) else HEAD_AXES
    return _on_each_device(kernel, mesh, head_axes, q, k, v, by_batch)


def _on_each_device(
    kernel: Kernel,
    mesh: AbstractMesh,
    head_axes: Any,
    q: Array,
    k: Array,
    v: Array,
    by_batch: dict[str, Array],
) -> Array:
    """Lets `head_axes` split the heads, and other axes the batch, wherever they divide it.

    An automatic split cannot be read while tracing. A wrong guess costs traffic, and no accuracy.
    """
    sizes = {"batch": len(q), "heads": q.shape[2]}
    axes: dict[str, tuple[str, ...]] = {"batch": (), "heads": ()}
    for axis in mesh.auto_axes:
        for name in ("heads", "batch") if axis in head_axes else ("batch", "heads"):
            if sizes[name] % mesh.shape[axis] == 0:
                sizes[name] //= mesh.shape[axis]
                axes[name] += (axis,)
                break
    key_heads = math.lcm(k.shape[2], q.shape[2] // sizes["heads"])
    k, v = (jnp.repeat(x, key_heads // x.shape[2], 2) for x in (k, v))
    spec = PartitionSpec(axes["batch"], None, axes["heads"])
    return jax.shard_map(
        lambda arrays, by_batch: kernel(*arrays, **by_batch),
        mesh=mesh,
        in_specs=(spec, PartitionSpec(axes["batch"])),
        out_specs=spec,
        axis_names=set(mesh.auto_axes),
        check_vma=False,
    )((q, k, v), by_batch)


def _without_a_mesh(
    kernel: Kernel, q: Array, k: Array, v: Array, by_batch: dict[str, Array]
) -> Array:
    """Under `jit(in_shardings=…)` there are no axes to name, but XLA's choice can be narrowed."""
    groups = k.shape[2]
    q, k, v = _split_alike([q, k, v], groups)
    # This is never true, and makes the other operands' batch follow the queries'.
    never = q[:, 0, 0, 0] > jnp.inf
    by_batch = {name: x ^ never.reshape(-1, *[1] * (x.ndim - 1)) for name, x in by_batch.items()}
    return _split_alike([kernel(q, k, v, **by_batch)], groups)[0]


def _split_alike(arrays: list[Array], groups: int) -> list[Array]:
    """The same arrays, of which XLA can split only the batch and the groups of heads, and alike.

    They pass through one array `[batch, groups, rest]`. A split carries over to a merged axis only
    from its leading part, which here is the heads' own dimension. On one device XLA removes it all.
    """
    batch, dim = len(arrays[0]), arrays[0].shape[3]
    parts = [x.reshape(batch, x.shape[1], groups, -1, dim).transpose(0, 2, 4, 3, 1) for x in arrays]
    flat = [part.reshape(batch, groups, -1) for part in parts]
    whole = _barrier_p.bind(jnp.concat(flat, axis=2))
    flat = list(jax.lax.split(whole, [x.shape[2] for x in flat], axis=2))
    return [
        own.reshape(part.shape).transpose(0, 4, 1, 3, 2).reshape(x.shape)
        for own, part, x in zip(flat, parts, arrays, strict=True)
    ]


def _lower_barrier(context: Any, x: Any) -> Any:
    if getattr(context.module_context.axis_context, "num_devices", 1) == 1:
        return [x]
    return mlir.lower_fun(jax.lax.optimization_barrier, multiple_results=False)(context, x)


_barrier_p = jax.extend.core.Primitive("barrier_on_several_devices")
"""The identity. The number of devices is known only when a program is lowered."""
_barrier_p.def_impl(lambda x: x)
_barrier_p.def_abstract_eval(lambda x: x)
ad.deflinear2(_barrier_p, lambda cotangent, _: [_barrier_p.bind(cotangent)])
batching.defvectorized(_barrier_p)
mlir.register_lowering(_barrier_p, _lower_barrier)
