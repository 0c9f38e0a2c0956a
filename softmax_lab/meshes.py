"""Lets code that gathers, scatters and loops take arrays on a mesh with explicit axes.

Such code would have to say how each of its steps is split. With the axes made automatic, XLA works
that out, and only the results need a spec.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import AbstractMesh, PartitionSpec

WEIGHTS_AXIS = "weights"
BATCH_AXES = ("data", WEIGHTS_AXIS)
"""The lab's mesh axes that split a batch. The second also splits the weights, as in FSDP."""


def split_as_a_batch(activations: Any) -> Any:
    """Where the weights are sharded, tells XLA to gather those and not the activations."""
    mesh = jax.sharding.get_abstract_mesh()
    is_ours = set(BATCH_AXES) <= set(mesh.auto_axes)
    if not is_ours or len(activations) % math.prod(mesh.shape[axis] for axis in BATCH_AXES):
        return activations
    return jax.lax.with_sharding_constraint(activations, PartitionSpec(BATCH_AXES))


def mesh_of(arrays: Any) -> AbstractMesh:
    """The mesh in force or, failing that, the one that these arrays live on. It may be empty."""
    leaves = [leaf for leaf in jax.tree.leaves(arrays) if isinstance(leaf, jax.Array)]
    meshes = [jax.sharding.get_abstract_mesh(), *(jax.typeof(x).sharding.mesh for x in leaves)]
    return next((mesh for mesh in meshes if not mesh.empty), meshes[0])


def spec_of(array: Any) -> PartitionSpec:
    """The explicit axes that split each of an array's dimensions."""
    leaves = jax.tree.leaves(array)  # An `nnx.Param` holds its array as its one leaf.
    return jax.typeof(leaves[0]).sharding.spec if len(leaves) == 1 else PartitionSpec()


def with_automatic_axes(
    function: Callable[..., Any], *arrays: Any, specs: Callable[[Any], Any] | None = None
) -> Any:
    """`function(*arrays)`. The results are split as `specs(their shapes)` says, or else whole."""
    mesh = mesh_of(arrays)
    if not mesh.explicit_axes:
        return function(*arrays)
    automatic = jax.sharding.auto_axes(jax.jit(function), axes=mesh.explicit_axes)

    @jax.jit
    def call(*arrays: Any) -> Any:
        with jax.sharding.use_abstract_mesh(mesh):
            placed = functools.partial(automatic, out_sharding=PartitionSpec())
            if specs is not None:
                placed = functools.partial(
                    placed, out_sharding=specs(jax.eval_shape(placed, *arrays))
                )
            # A `shard_map` over the other axes cannot keep residuals whose axes are automatic.
            return (jax.checkpoint(placed) if mesh.manual_axes else placed)(*arrays)

    return call(*arrays)
