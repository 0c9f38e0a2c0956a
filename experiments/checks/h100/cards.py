"""Stand-in cards. XLA's CUDA compiler makes the real program for them, which cannot be run."""

import functools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import topologies
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from experiments.checks.h100.program import Program

CUBLAS: dict[str, str | bool] = {"xla_gpu_enable_triton_gemm": False}
"""Leaves the products to cuBLAS. Without a card, XLA cannot tune its own kernels for them."""


@functools.cache
def cards() -> list[Any]:
    """The eight cards of one host. This needs `jax[cuda12]`, and `JAX_PLATFORMS=cpu`."""
    card = Path(__file__).with_name("card.txtpb").read_text("utf-8")
    return topologies.get_topology_desc(
        platform="cuda", target_config=card, topology="1x1x8"
    ).devices


def mesh(kind: AxisType = AxisType.Auto, **sizes: int) -> Mesh:
    """`mesh(data=2, model=4)`."""
    devices = np.array(cards()[: math.prod(sizes.values())]).reshape(*sizes.values())
    return Mesh(devices, tuple(sizes), axis_types=(kind,) * len(sizes))


def array(shape: tuple[int, ...], dtype: Any, on: Mesh | None = None, *spec: Any) -> Any:
    """The type of an array on the first card, or on a mesh with this spec."""
    one_card = jax.sharding.make_single_device_sharding(cards()[0])
    sharding = one_card if on is None else NamedSharding(on, PartitionSpec(*spec))
    return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)


def on_one_card(tree: Any) -> Any:
    """The types of a tree's arrays, on the first card."""
    return jax.tree.map(lambda leaf: array(leaf.shape, leaf.dtype), tree)


def compiled(function: Callable[..., Any], *arguments: Any, **options: Any) -> Program:
    """What the compiler makes of a function of these types. `options` go to `jax.jit`."""
    return Program(jax.jit(function, **options).lower(*arguments).compile())


def with_cublas(function: Callable[..., Any], *arguments: Any) -> Program:
    """`compiled`, in the form that `time_model` reads."""
    return compiled(function, *arguments, compiler_options=CUBLAS)
