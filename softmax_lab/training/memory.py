"""What happens when a run does not fit in memory."""

import contextlib
import math
import os
from collections.abc import Iterator
from typing import Any

import jax

from softmax_lab.errors import InputError
from softmax_lab.tasks.settings import Settings


def require_room(shapes: Any) -> None:
    """Refuses a state that alone outgrows a device, before XLA or the kernel ends the process."""
    needed = sum(
        math.prod(leaf.sharding.shard_shape(leaf.shape)) * leaf.dtype.itemsize
        for leaf in jax.tree.leaves(shapes)
    )
    host = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    room = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", host)
    if needed > room:
        raise MemoryError(f"its state takes {needed / 1e9:,.1f} GB, of {room / 1e9:,.1f} GB")


@contextlib.contextmanager
def explaining_memory(settings: Settings) -> Iterator[None]:
    """Turns running out of memory into advice."""
    try:
        yield
    except (jax.errors.JaxRuntimeError, MemoryError) as error:
        cause = str(error).partition("\n")[0]
        full = "RESOURCE_EXHAUSTED" in cause or "out of memory" in cause.lower()
        if not (full or isinstance(error, MemoryError)):
            raise
        raise InputError(
            f"The run does not fit in memory ({cause[:200]}). Lower "
            f"{', '.join(settings.memory_keys)} or the sizes in model={settings.model}."
        ) from error
