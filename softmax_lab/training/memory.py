"""Refuses a run that cannot fit in memory, from its shapes alone, and says which keys to lower."""

import contextlib
import dataclasses
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax

from softmax_lab.errors import InputError
from softmax_lab.tasks.config import columns
from softmax_lab.tasks.settings import Settings
from softmax_lab.training.devices import MeshShape

LARGEST_DEVICE = 2**42
"""The bytes that a device is taken to have where it is not known, as on a cluster's login node."""
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_NEVER_FUSED = ("dot_general", "conv_general_dilated", "scan", "sort")
"""The operations whose results a compiler must hold in memory."""


class DeviceMemory(NamedTuple):
    """The devices that a run will find.

    Attributes:
        devices: How many there are.
        bytes: The memory of each.
        is_host: Whether they are this host's CPU, and so share those bytes.
    """

    devices: int
    bytes: int
    is_host: bool = False

    @classmethod
    def here(cls) -> "DeviceMemory":
        """This process's devices."""
        limit = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", 0)
        return cls.of(jax.device_count(), limit)

    @classmethod
    def of(cls, devices: int, limit: int) -> "DeviceMemory":
        """Devices of this host, with the limit that JAX reports for them, which for a CPU is 0."""
        return cls(devices, limit) if limit else cls(devices, _host_memory(), is_host=True)

    def require(self, each_device: int, devices: int, what: str) -> None:
        """Raises `MemoryError` unless so many devices can each hold so many bytes."""
        needed = each_device * (devices // jax.process_count() if self.is_host else 1)
        if needed > self.bytes:
            raise MemoryError(f"{what} takes {_gigabytes(needed)}, of {_gigabytes(self.bytes)}")


def size_in_bytes(tree: Any) -> int:
    """The bytes of some arrays, or of their shapes."""
    leaves = (leaf for leaf in jax.tree.leaves(tree) if hasattr(leaf, "dtype"))
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in leaves)


def require_room_for_state(state: Any, layout: MeshShape, room: DeviceMemory) -> None:
    """Refuses weights and optimiser state whose shapes alone outgrow a device."""
    sizes = jax.tree.map(
        lambda leaf, spec: size_in_bytes(leaf) // layout.parts(spec),
        state,
        layout.state_specs(state),
    )
    room.require(sum(jax.tree.leaves(sizes)), layout.count, "its state")


def require_room_for_step(step: jax.stages.Traced, devices: int, room: DeviceMemory) -> None:
    """Refuses a step, to be split over so many devices, whose temporaries outgrow them.

    An accelerator reports running out of memory, but on a CPU the kernel ends the process without
    a word. So there, a step that may not fit is compiled, for the compiler's own count.
    """
    results = [
        (equation.primitive.name, size_in_bytes([out.aval for out in equation.outvars]))
        for equation in _equations(step.jaxpr)
    ]
    # No compiler holds a thousandth of an array that it fuses away, and sizes past that overflow.
    least = max(size if name in _NEVER_FUSED else size // 1000 for name, size in results)
    room.require(least // devices, devices, "one array of its step")
    arguments = size_in_bytes(step.jaxpr.in_avals)
    if room.is_host and arguments + sum(size for _, size in results) > room.bytes:
        compiled = step.lower().compile()
        memory = compiled.memory_analysis()
        used = len(jax.tree.leaves(compiled.output_shardings)[0].device_set)
        room.require(memory.argument_size_in_bytes + memory.temp_size_in_bytes, used, "its step")


@contextlib.contextmanager
def explaining_memory(settings: Settings) -> Iterator[None]:
    """Turns running out of memory, and a size that overflows a library's integers, into advice."""
    try:
        yield
    except (InputError, OSError):
        raise
    except Exception as error:
        cause = str(error).partition("\n")[0]
        for key, size in _sizes(settings).items():
            if size >= 2**31:
                raise InputError(f"{key}={size:.3g} is too large. Lower it.") from error
        is_full = "RESOURCE_EXHAUSTED" in cause or "out of memory" in cause.lower()
        if not (is_full or isinstance(error, MemoryError | OverflowError)):
            raise
        cause = "a size overflows 32 bits" if isinstance(error, OverflowError) else cause
        head = f" and head={settings.head}" if hasattr(settings, "head") else ""
        raise InputError(
            f"The run does not fit in memory ({cause[:200]}). Lower "
            f"{', '.join(settings.memory_keys)} or the sizes in model={settings.model}{head}. "
            "Where only a step does not fit, microbatches and remat help too, and on several "
            "devices weight_shards."
        ) from error


def _sizes(settings: Settings) -> dict[str, float]:
    """The numbers that may become an array's size, by key."""
    config = dataclasses.asdict(settings)
    calls = {key: config[key] for key in ("model", "head", "input_layer") if config.get(key)}
    with contextlib.suppress(InputError):
        config = columns(config, calls)
    return {
        key: value
        for key, value in config.items()
        # A call string keeps a size as it was written, such as 1e30.
        if isinstance(value, int | float if "." in key else int)
        and not (key.startswith("data.") or key.endswith("_every"))
    }


def _equations(jaxpr: Any) -> Iterator[Any]:
    """Every operation of a traced program, with those inside its loops, branches and calls."""
    for equation in jaxpr.eqns:
        yield equation
        for value in equation.params.values():
            for inner in value if isinstance(value, tuple) else [value]:
                if hasattr(inner, "eqns"):
                    yield from _equations(inner)


def _host_memory() -> int:
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for file in _CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError):  # There is no such file, or it says "max".
            limits.append(int(Path(file).read_text()))
    return min(limits)


def _gigabytes(size: int) -> str:
    return f"{size / 10**9:,.1f} GB" if size < 10**18 else "over a billion GB"
