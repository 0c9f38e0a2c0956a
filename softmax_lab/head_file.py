"""A head and its parameters in one `.npz` file."""

import json
import os
import uuid
import zipfile
from typing import Any

import jax.numpy as jnp
import numpy as np

from softmax_lab.errors import InputError, local_path, require
from softmax_lab.heads.base import Head, Params
from softmax_lab.heads.serialization import from_state, to_state

FORMAT_VERSION = 1


def save_head(path: str | os.PathLike[str], head: Head, params: Params) -> None:
    """Writes the head's tables with its parameters, which mean nothing without them.

    A file that is already at `path` is replaced only once the new one is whole and on disk.
    """
    require(isinstance(head, Head), f"head must be a heads.Head, not {type(head).__name__}.")
    layout, tables = to_state(head)
    arrays: dict[str, Any] = {}

    def store(tree: Any, place: str) -> Any:
        if tree is None:
            return None
        if hasattr(tree, "items"):
            require(all(isinstance(key, str) for key in tree), f"{place} must have string keys.")
            return {key: store(value, f"{place}[{key!r}]") for key, value in tree.items()}
        array, name = np.asarray(tree), str(len(arrays))
        require(array.dtype != object, f"{place} must be an array, or a dict of arrays.")
        # NumPy's format has no bfloat16 or float8, and float32 holds them exactly.
        arrays[name] = array if array.dtype.type.__module__ == "numpy" else array.astype(np.float32)
        return [name, array.dtype.name]

    index = {
        "format_version": FORMAT_VERSION,
        "head": layout,
        "tables": store(tables, "head"),
        "params": store(params, "params"),
    }
    target = local_path(path, "file").resolve()
    partial = target.with_name(f"{uuid.uuid4().hex}.partial")
    try:
        with partial.open("xb") as file:
            np.savez(file, index=json.dumps(index), **arrays)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def load_head(path: str | os.PathLike[str]) -> tuple[Head, dict[str, Any]]:
    """`(head, params)` as they were saved. Nothing is rebuilt, and no code in the file is run."""
    path = local_path(path, "file")

    def restore(tree: Any) -> Any:
        if isinstance(tree, dict):
            return {key: restore(value) for key, value in tree.items()}
        return tree and jnp.asarray(file[tree[0]].astype(tree[1], copy=False))

    try:
        with zipfile.ZipFile(path), np.load(path) as file:
            index = json.loads(file["index"].item())
            require(
                index["format_version"] <= FORMAT_VERSION,
                f"{path} has format {index['format_version']}. Upgrade softmax_lab to read it.",
            )
            layout = index["head"]
            tables, params = restore(index["tables"]), restore(index["params"])
    except InputError:
        raise
    except (zipfile.BadZipFile, EOFError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path} is damaged, or was not written by save_head.") from error
    return from_state(layout, tables), params
