"""Which devices a run uses, and where each array lives.

The mesh has the axis "data", which splits the batch or the replicas. With `weight_shards` it also
has "weights", which splits the batch further, and every matrix with its optimiser state. With
`table_shards` it has "vocab". One device has no mesh.
"""

import contextlib
import dataclasses
import math
import warnings
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, Sharding, make_single_device_sharding
from jax.sharding import PartitionSpec as P

from softmax_lab.errors import InputError, require
from softmax_lab.meshes import BATCH_AXES, WEIGHTS_AXIS
from softmax_lab.tasks.settings import Settings
from softmax_lab.tasks.task import Task


@dataclasses.dataclass(frozen=True)
class MeshShape:
    """A task split over `data` × `weights` × `vocab` devices, whichever those are."""

    task: Task
    data: int
    weights: int
    vocab: int

    @property
    def sizes(self) -> dict[str, int]:
        """The mesh's axes."""
        others = {WEIGHTS_AXIS: self.weights, "vocab": self.vocab}
        return {"data": self.data} | {axis: size for axis, size in others.items() if size > 1}

    @property
    def count(self) -> int:
        """The number of devices."""
        return math.prod(self.sizes.values())

    @property
    def batch_axes(self) -> tuple[str, ...]:
        """The axes that split a batch."""
        return tuple(axis for axis in BATCH_AXES if axis in self.sizes)

    def state_specs(self, state: Any) -> Any:
        """How each leaf of a training state is split. A weight's moments are split as it is."""

        def spec(path: tuple[Any, ...], leaf: Any) -> P:
            names = tuple(jax.tree_util.keystr((entry,), simple=True) for entry in path)
            if names[0] == "tally" and jax.process_count() > 1:  # Each host reads all of it.
                return P()
            if self.task.replicas or names[0] == "carry":
                return P(self.batch_axes) if leaf.ndim else P()
            is_table = any(names[-len(table) :] == table for table in self.task.row_sharded)
            axes: list[str | None] = [None] * leaf.ndim
            if is_table and self.vocab > 1:
                axes[0] = "vocab"
            divisible = [
                i for i, n in enumerate(leaf.shape) if n % self.weights == 0 and not axes[i]
            ]
            if self.weights > 1 and leaf.ndim > 1 and divisible:
                axes[divisible[0]] = WEIGHTS_AXIS
            return P(*axes) if any(axes) else P()

        return jax.tree.map_with_path(spec, state)

    def parts(self, spec: P) -> int:
        """Into how many parts a spec splits an array."""
        return math.prod(self.sizes[axis] for axis in jax.tree.leaves(tuple(spec)))


@dataclasses.dataclass(frozen=True)
class DeviceMesh(MeshShape):
    """A layout on the first of the `available` devices."""

    available: Sequence[Any]

    @property
    def devices(self) -> list[Any]:
        """Those that are used, by slice and by host, so that a table's shards are neighbours."""
        ordered = sorted(
            self.available, key=lambda d: (getattr(d, "slice_index", None) or 0, d.process_index)
        )
        return ordered[: self.count]

    @property
    def mesh(self) -> Mesh | None:
        """The devices by axis.

        `jax.make_mesh` would refuse devices of several slices, as those of two GPU hosts are, and
        TPU chips that do not form a cuboid, as the first five of eight do not.
        """
        if len(self.devices) == 1:
            return None
        sizes = self.sizes
        grid = np.array(self.devices, object).reshape(*sizes.values())
        return Mesh(grid, tuple(sizes), axis_types=(AxisType.Auto,) * len(sizes))

    def active(self) -> contextlib.AbstractContextManager[Any]:
        """The context in which the task's functions see the mesh."""
        return contextlib.nullcontext() if self.mesh is None else jax.set_mesh(self.mesh)

    def sharding(self, *axes: Any) -> Sharding:
        """Splits an array's leading dimensions over these axes, and copies it over the others."""
        if self.mesh is None:
            return make_single_device_sharding(self.devices[0])
        return NamedSharding(self.mesh, P(*axes))

    def state_shardings(self, state: Any) -> Any:
        """A sharding for each leaf of a training state."""
        return jax.tree.map(lambda spec: self.sharding(*spec), self.state_specs(state))

    def __str__(self) -> str:
        used, present, hosts = self.devices, len(self.available), _hosts(self.available)
        asked = self.task.table_shards
        text = f"{len(used)} of {present} devices" if present > 1 else "1 device"
        text += f" ({used[0].device_kind})" + (f" of {hosts} hosts" if hosts > 1 else "")
        text += f", with {self.weights} weight shards" * (self.weights > 1)
        text += f", with {self.vocab} embedding shard{'s' * (self.vocab > 1)}" * (asked > 1)
        return text + f" (table_shards={asked} does not divide the devices)" * (self.vocab < asked)


def choose_placement(
    settings: Settings, task: Task, available: Sequence[Any] | None = None
) -> DeviceMesh:
    """Places a task on some of these devices, which by default are all that JAX sees."""
    available = tuple(jax.devices() if available is None else available)
    layout = choose_layout(settings, task, len(available), use_all=_hosts(available) > 1)
    return DeviceMesh(task, layout.data, layout.weights, layout.vocab, available)


def choose_layout(
    settings: Settings, task: Task, present: int, *, use_all: bool = False
) -> MeshShape:
    """Uses `settings.devices`, or else the most devices that divide the batch or the replicas.

    Several hosts must `use_all`, since one whose devices were left out could not take part.
    """
    asked, shards = settings.devices, task.table_shards
    require(asked <= present, f"devices={asked}, but JAX sees {present}. Lower it, or set it to 0.")
    if use_all:
        require(asked in (0, present), f"Hosts use all {present} devices: set devices=0.")
        asked = present
    key, size, parts = "batch_size", settings.batch_size, settings.microbatches
    if task.replicas:
        key, size, parts = "replicas", task.replicas, 1
    fits = [n for n in range(1, present + 1) if size % (parts * n // math.gcd(n, shards)) == 0]
    if asked and asked not in fits:
        raise InputError(
            f"{key}={size} does not divide evenly over devices={asked}"
            + (f" and microbatches={parts}" if parts > 1 else "")
            + f". Make {key} a multiple of {parts * asked // math.gcd(asked, shards)}"
            + ("." if use_all else f", or set devices to one of {fits}.")
        )
    count = asked or fits[-1]
    vocab = math.gcd(count, shards)
    weights = math.gcd(count // vocab, settings.weight_shards)
    require(not (task.replicas and settings.weight_shards > 1), "Replicas take no weight_shards.")
    if weights < settings.weight_shards:
        warnings.warn(
            f"weight_shards={settings.weight_shards} does not divide the {count // vocab} devices "
            f"that split the batch, so the number of weight shards is {weights}.",
            stacklevel=2,
        )
    return MeshShape(task, count // vocab // weights, weights, vocab)


def split_batch(batch: Any) -> Any:
    """Spreads each leaf's leading axis over the mesh, if there is one."""
    axes = tuple(axis for axis in BATCH_AXES if axis in jax.sharding.get_abstract_mesh().axis_names)
    return jax.lax.with_sharding_constraint(batch, P(axes)) if axes else batch


def is_writer() -> bool:
    """Whether this is the one host that writes logs and messages."""
    return jax.process_index() == 0


def _hosts(devices: Sequence[Any]) -> int:
    return len({device.process_index for device in devices})
