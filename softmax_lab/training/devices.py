"""Which devices a run uses, and where each array lives.

The mesh has the axis "data", over which the batch or the replicas are split, and with sharded
tables also "vocab". One device has no mesh.
"""

import contextlib
import dataclasses
import math
from typing import Any

import jax
from jax.sharding import AxisType, Mesh, NamedSharding, Sharding, make_single_device_sharding
from jax.sharding import PartitionSpec as P

from softmax_lab.errors import InputError, require
from softmax_lab.tasks.settings import Settings
from softmax_lab.tasks.task import Task


@dataclasses.dataclass(frozen=True)
class Placement:
    """A task on `data` times `vocab` devices."""

    task: Task
    data: int
    vocab: int

    @property
    def mesh(self) -> Mesh | None:
        """The devices by axis."""
        count = self.data * self.vocab
        if count == 1:
            return None
        axes = {"data": self.data} | ({"vocab": self.vocab} if self.vocab > 1 else {})
        auto = (AxisType.Auto,) * len(axes)
        return jax.make_mesh((*axes.values(),), (*axes,), auto, devices=jax.devices()[:count])

    def active(self) -> contextlib.AbstractContextManager[Any]:
        """The context in which the task's functions see the mesh."""
        return contextlib.nullcontext() if self.mesh is None else jax.set_mesh(self.mesh)

    def sharding(self, *axes: str) -> Sharding:
        """Splits an array's leading dimensions over these axes, and copies it over the others."""
        if self.mesh is None:
            return make_single_device_sharding(jax.devices()[0])
        return NamedSharding(self.mesh, P(*axes))

    def state_shardings(self, state: Any) -> Any:
        """A sharding for each leaf of a training state. A table's moments are split as it is."""
        whole, by_data = self.sharding(), self.sharding("data")
        by_rows = self.sharding("vocab") if self.vocab > 1 else whole

        def place(path: tuple[Any, ...], leaf: Any) -> Sharding:
            names = tuple(jax.tree_util.keystr((entry,), simple=True) for entry in path)
            if names[0] == "tally" and jax.process_count() > 1:  # Each host reads all of it.
                return whole
            if self.task.replicas or names[0] == "carry":
                return by_data if leaf.ndim else whole
            is_table = any(names[-len(table) :] == table for table in self.task.row_sharded)
            return by_rows if is_table else whole

        return jax.tree.map_with_path(place, state)

    def __str__(self) -> str:
        count, hosts = self.data * self.vocab, jax.process_count()
        text = f"{count} of {jax.device_count()} devices" if jax.device_count() > 1 else "1 device"
        text += f" ({jax.devices()[0].device_kind})" + (f" of {hosts} hosts" if hosts > 1 else "")
        if self.vocab < self.task.table_shards:
            asked = self.task.table_shards
            return f"{text}, which split each table {self.vocab}-fold, not {asked}-fold as asked"
        return f"{text}, which split each table {self.vocab}-fold" if self.vocab > 1 else text


def choose_placement(settings: Settings, task: Task) -> Placement:
    """Uses `settings.devices`, or else the most devices that divide the batch or the replicas."""
    present = jax.device_count()
    if jax.process_count() > 1:
        require(
            settings.devices in (0, present), f"Hosts use all {present} devices: set devices=0."
        )
        settings = dataclasses.replace(settings, devices=present)
    return Placement(task, *split_devices(settings, task, present))


def split_devices(settings: Settings, task: Task, present: int) -> tuple[int, int]:
    """The sizes of the "data" and "vocab" axes, where `present` devices are there to be used."""
    asked, shards = settings.devices, task.table_shards
    require(asked <= present, f"devices={asked}, but JAX sees {present}. Lower it, or set it to 0.")
    key = "replicas" if task.replicas else "batch_size"
    size = task.replicas or settings.batch_size
    fits = [n for n in range(1, present + 1) if size % (n // math.gcd(n, shards)) == 0]
    if asked and asked not in fits:
        raise InputError(
            f"{key}={size} does not divide evenly over devices={asked}. Make {key} a multiple of "
            f"{asked // math.gcd(asked, shards)}, or set devices to one of {fits}."
        )
    count = asked or fits[-1]
    return count // math.gcd(count, shards), math.gcd(count, shards)


def split_batch(batch: Any) -> Any:
    """Spreads each leaf's leading axis over the "data" axis of the mesh, if there is one."""
    if jax.sharding.get_abstract_mesh().empty:
        return batch
    return jax.lax.with_sharding_constraint(batch, P("data"))


def is_writer() -> bool:
    """Whether this is the one host that writes logs and messages."""
    return jax.process_index() == 0
