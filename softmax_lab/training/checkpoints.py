"""Orbax checkpoints that are either whole or known to be damaged.

`checkpoints/STEP/arrays` is one flat Orbax item. `checkpoints/STEP/manifest.json` holds the
arrays' nesting, the training time so far and a checksum of every file. A checkpoint gets its name
only when it is complete. `best_checkpoint/STEP` has the same form, without the optimiser's state.

Orbax's `CheckpointManager` would name a step's folder and drop the oldest before a manifest could
be added, and it takes any numbered folder for its own. So only the arrays are left to Orbax.
"""

import contextlib
import dataclasses
import hashlib
import json
import os
import re
import shutil
import sys
import tempfile
import uuid
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from jax.experimental import multihost_utils

from softmax_lab.errors import require
from softmax_lab.terminal import say
from softmax_lab.training.devices import is_writer
from softmax_lab.training.run_folder import replace_file, to_json

KEPT = 2
BEST = "best_checkpoint"
READABLE = ("params", "tables", "tally")
"""The parts that are nested dicts, and so can be read without building the task."""
_REMOVED = ".removed-"


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """One intact checkpoint. Only the best one has a `score`, which is that of its validation."""

    path: Path
    step: int
    seconds: float
    layout: Mapping[str, Any]
    score: float | None = None

    def read(self, *names: str) -> dict[str, Any]:
        """Some of the `READABLE` parts, as NumPy arrays."""
        like = jax.tree.map(_read_shape, {name: self.layout[name] for name in names})
        return self.restore(like)

    def restore(self, like: Any) -> Any:
        """The arrays that a tree of `ShapeDtypeStruct`s names, on its devices if it has any."""
        wanted = _stored_leaves(like)
        arguments = {
            name: ocp.ArrayRestoreArgs(sharding=leaf.sharding)
            if leaf.sharding
            else ocp.RestoreArgs(restore_type=np.ndarray)
            for name, leaf in wanted.items()
        }
        request = ocp.args.PyTreeRestore(wanted, restore_args=arguments, partial_restore=True)
        with _plainly_named(self.path) as folder, ocp.PyTreeCheckpointer() as checkpointer:
            arrays = checkpointer.restore(folder / "arrays", request)

        def pick(path: Any, leaf: Any) -> Any:
            if not leaf.size:
                empty = np.zeros(leaf.shape, leaf.dtype)
                return jax.device_put(empty, leaf.sharding) if leaf.sharding else empty
            array = arrays[_name(path)]
            require(
                array.shape == leaf.shape,
                f"{_name(path)} has shape {array.shape} in {self.path}, but the config now gives "
                f"{leaf.shape}. Restore the variant's code, or start in another workdir.",
            )
            return array

        return jax.tree.map_with_path(pick, like)


def newest_checkpoint(workdir: Path) -> Checkpoint | None:
    """The newest checkpoint that is intact, with a warning for each newer one. None if none."""
    steps = _steps(workdir / "checkpoints")
    for step in reversed(steps):
        path = workdir / "checkpoints" / str(step)
        if manifest := _verified_manifest(path):
            return Checkpoint(path, step, manifest["seconds"], manifest["layout"])
        say(f"Warning: the checkpoint {path} is damaged. Trying the one before it.")
    require(
        not steps,
        f"Every checkpoint in {workdir / 'checkpoints'} is damaged. Restore them from a copy, or "
        "choose another workdir.",
    )
    return None


def best_checkpoint(workdir: Path) -> Checkpoint | None:
    """The intact checkpoint with the lowest validation score, or None if none was kept."""
    intact = []
    for step in _steps(workdir / BEST):  # A kill can leave the one before it as well.
        path = workdir / BEST / str(step)
        if found := _verified_manifest(path):
            intact.append(Checkpoint(path, step, found["seconds"], found["layout"], found["score"]))
        else:
            say(f"Warning: the checkpoint {path} is damaged.")
    return min(intact, key=lambda each: each.score or 0.0, default=None)


def save_checkpoint(workdir: Path, step: int, seconds: float, parts: Mapping[str, Any]) -> None:
    """Adds a checkpoint, then drops the oldest. Every host calls this."""
    folder = workdir / "checkpoints"
    _write(folder, step, {"seconds": seconds}, parts)
    _drop(folder, lambda steps: steps[:-KEPT])


def save_best(
    workdir: Path, step: int, seconds: float, parts: Mapping[str, Any], *, score: float
) -> None:
    """Writes a new best checkpoint, then drops the one before it. Every host calls this."""
    folder, readable = workdir / BEST, {name: parts[name] for name in READABLE}
    _write(folder, step, {"seconds": seconds, "score": score}, readable)
    _drop(folder, lambda steps: [other for other in steps if other != step])


def discard_checkpoints(workdir: Path, *, after: int) -> None:
    """Removes a save that was cut short, and the damaged checkpoints that a resume has passed."""
    for folder in (workdir / BEST, workdir / "checkpoints"):
        if (folder / "partial").exists():
            _remove(folder / "partial")
        for leftover in folder.glob(f"{_REMOVED}*"):
            shutil.rmtree(leftover, ignore_errors=True)
    for step in _steps(workdir / "checkpoints"):
        if step > after:
            _remove(workdir / "checkpoints" / str(step))


def _write(folder: Path, step: int, notes: Mapping[str, Any], parts: Mapping[str, Any]) -> None:
    """Writes `folder/STEP`, with the notes in its manifest."""
    partial = folder / "partial"
    try:
        with (
            _without_echoes_of_failure(),
            _plainly_named(folder.parent) as plain,
            ocp.PyTreeCheckpointer() as checkpointer,
        ):
            checkpointer.save(plain / folder.name / "partial" / "arrays", _stored_leaves(parts))
        if is_writer():
            # Orbax's marker names the folder's absolute path, which a shared run should not.
            (partial / "arrays" / "commit_success.txt").write_bytes(b"")
            layout = jax.tree.map(_write_shape, {name: parts[name] for name in READABLE})
            manifest = {**notes, "layout": layout}
            checksums = _checksums(partial, manifest)
            replace_file(partial / "manifest.json", to_json(manifest | {"sha256": checksums}))
            if step in _steps(folder):  # A resumed run has scored better at a step it took again.
                _remove(folder / str(step))
            partial.rename(folder / str(step))
    except (OSError, ValueError) as error:  # TensorStore reports a failed write as a ValueError.
        # Orbax cannot wait for its pending writes. The next launch removes what they leave.
        shutil.rmtree(partial, ignore_errors=True)
        cause = getattr(error, "strerror", None) or _os_reason(str(error))
        raise OSError(f"Cannot write the checkpoint of step {step} in {folder}: {cause}") from error


def _drop(folder: Path, which: Callable[[list[int]], list[int]]) -> None:
    """Removes the checkpoints that `which` picks from the sorted steps, while other hosts wait."""
    if is_writer():
        for step in which(_steps(folder)):
            _remove(folder / str(step))
    multihost_utils.sync_global_devices("checkpoint saved")


@contextlib.contextmanager
def _without_echoes_of_failure() -> Iterator[None]:
    """Drops the traceback that each pending write prints once Orbax has given up on a save.

    Those come from other threads, also after the error, so after an error the filter stays.
    """
    usual = sys.unraisablehook

    def hook(unraisable: Any) -> None:
        if str(unraisable.exc_value) != "Event loop is closed":
            usual(unraisable)

    sys.unraisablehook = hook
    yield
    sys.unraisablehook = usual


def _os_reason(message: str) -> str:
    """The operating system's words, out of TensorStore's long account of a failure."""
    code = re.search(r"os_error_code='(\d+)'", message)
    return os.strerror(int(code[1])) if code else message


@contextlib.contextmanager
def _plainly_named(folder: Path) -> Iterator[Path]:
    """A path to the folder that Orbax takes as it is: its own if that is plain, or else a link.

    Orbax reads a backslash as a slash, brackets as a pattern and `logs:/` as a bucket, and then
    writes elsewhere, or writes what it cannot read back.
    """
    folder = folder.resolve()
    if re.fullmatch(r"[\w/ .,=+~@()-]+", str(folder)) and ".__lock" not in str(folder):
        yield folder
        return
    with tempfile.TemporaryDirectory() as scratch:
        link = Path(scratch, "run")
        link.symlink_to(folder)
        yield link


def _remove(path: Path) -> None:
    # Renamed first, so that a kill leaves no half of a checkpoint under a step's name. On NFS, a
    # file that a reader has open cannot go yet, and is left for the next launch.
    removed = path.rename(path.with_name(f"{_REMOVED}{uuid.uuid4().hex}"))
    shutil.rmtree(removed, ignore_errors=True)


def _steps(folder: Path) -> list[int]:
    """The steps of our checkpoints, whole or damaged. Anything else in the folder is left alone."""
    return sorted(
        int(path.name)
        for path in folder.glob("*")
        if re.fullmatch("[1-9][0-9]*", path.name)
        and any((path / part).exists() for part in ("arrays", "manifest.json"))
    )


def _verified_manifest(path: Path) -> dict[str, Any] | None:
    try:
        manifest = dict(json.loads((path / "manifest.json").read_bytes()))
        stored = manifest.pop("sha256")
        # A file that was added since, as a file browser does, is no damage.
        found = _checksums(path, manifest)
        intact = all(stored[name] == found[name] for name in ("manifest", *stored))
        return manifest if intact else None
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return None


def _checksums(path: Path, manifest: Mapping[str, Any]) -> dict[str, str]:
    checksums = {"manifest": hashlib.sha256(to_json(manifest).encode()).hexdigest()}
    for file in sorted((path / "arrays").rglob("*")):
        if file.is_file():
            with file.open("rb") as stream:
                digest = hashlib.file_digest(stream, "sha256").hexdigest()
            checksums[file.relative_to(path).as_posix()] = digest
    return checksums


def _name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")


def _stored_leaves(tree: Any) -> dict[str, Any]:
    """The leaves by name, but for empty ones, which Orbax refuses."""
    return {_name(path): leaf for path, leaf in jax.tree.leaves_with_path(tree) if leaf.size}


def _write_shape(leaf: Any) -> str:
    return " ".join(map(str, (leaf.dtype, *leaf.shape)))


def _read_shape(text: str) -> jax.ShapeDtypeStruct:
    dtype, *sizes = text.split()
    return jax.ShapeDtypeStruct(tuple(map(int, sizes)), np.dtype(dtype))
