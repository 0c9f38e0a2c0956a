"""The tensors of a checkpoint, read one at a time so that loading needs little spare memory."""

import contextlib
import dataclasses
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax.numpy as jnp  # With it, NumPy knows bfloat16.
import numpy as np

from softmax_lab.errors import InputError, require

_FLOATS = ("F64", "F32", "F16", "BF16")
_BODY_PREFIX = re.compile(r"^(transformer|model)\.")
"""A checkpoint's names have one of these if it was saved with its output layer."""
_BUFFER = re.compile(r"\.(attn\.(masked_)?bias|rotary_emb\.inv_freq)$")
"""Masks and frequencies that older versions of transformers saved beside the weights."""


@dataclasses.dataclass(frozen=True)
class Lazy:
    """An array that stays on disk until `np.asarray` reads it, and is not kept afterwards."""

    shape: tuple[int, ...]
    read: Callable[[], np.ndarray]

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.asarray(self.read(), dtype)


class Tensors:
    """Gives out tensors by name, and knows which ones nobody has asked for."""

    def __init__(self, shards: Sequence[Path]) -> None:
        self._places: dict[str, tuple[Path, str]] = {}
        for shard in shards:
            with _opened(shard) as file:
                names = file.keys()
                self._places |= {_BODY_PREFIX.sub("", name): (shard, name) for name in names}
        self._unread = {name for name in self._places if not _BUFFER.search(name)}

    def __contains__(self, name: str) -> bool:
        return name in self._places

    def stored(self, name: str, *shape: int) -> Callable[[], np.ndarray]:
        """What reads a tensor in float32. That it is there, with this shape, is checked now."""
        require(name in self, f"The weights lack {name}, which config.json calls for.")
        shard, stored_name = self._places[name]
        with _opened(shard) as file:
            header = file.get_slice(stored_name)
            dtype, found = header.get_dtype(), tuple(header.get_shape())
        require(
            dtype in _FLOATS, f"{name} has the type {dtype}. Quantised weights are not implemented."
        )
        require(found == shape, f"{name} has the shape {found}, but config.json gives {shape}.")
        self._unread.discard(name)

        def read() -> np.ndarray:
            # The file is mapped anew each time, or all of it would stay in memory beside its copy.
            with _opened(shard) as file:
                return file.get_tensor(stored_name).astype(jnp.float32, copy=False)

        return read

    def require_all_read(self) -> None:
        """Refuses a checkpoint with weights that our transformer would leave out."""
        unread = sorted(self._unread)
        require(
            not unread,
            f"The weights hold {', '.join(unread[:3])}{', …' * (len(unread) > 3)}, for which the "
            "architecture in config.json has no place.",
        )


@contextlib.contextmanager
def _opened(shard: Path) -> Iterator[Any]:
    import safetensors

    try:
        with safetensors.safe_open(shard, framework="numpy") as file:
            yield file
    except safetensors.SafetensorError as error:
        raise InputError(
            f"{shard} is not a whole safetensors file ({error}). Download it again; a git clone "
            "needs `git lfs pull`."
        ) from None
