"""Writes a model's weights and files as transformers' `save_pretrained` does."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from flax.traverse_util import flatten_dict

from softmax_lab.errors import local_path, require
from softmax_lab.models.architecture import Architecture
from softmax_lab.models.pretrained import files
from softmax_lab.models.pretrained.checkpoint import FAMILIES, OUTPUT_TABLE

SHARD_BYTES = 4 * 10**9
_MANIFEST = "softmax_lab_export.json"
"""It lists an export's files, so that the next export replaces those and no others."""


def tensors(
    family: str, a: Architecture, weights: Mapping[str, Any]
) -> Iterator[tuple[str, np.ndarray]]:
    """The inverse of `Pretrained.weights`: each tensor under its name in a checkpoint."""
    module, body = FAMILIES[family], flatten_dict(weights["body"]["transformer"], sep="/")
    yield module.PREFIX + module.INPUT_TABLE, np.asarray(weights["input"], np.float32)
    if weights["output"] is not weights["input"]:
        yield OUTPUT_TABLE, np.asarray(weights["output"], np.float32)
    for link in module.links(a, family):
        whole = np.concatenate([np.asarray(body[path], np.float32) for path in link.ours])
        parts = np.split(whole - np.float32(link.offset), len(link.theirs))
        for name, part in zip(link.theirs, parts, strict=True):
            yield module.PREFIX + name, part.T if link.transposed else part


def write(
    folder: str | os.PathLike[str],
    named: Iterator[tuple[str, np.ndarray]],
    documents: Mapping[str, Any],
) -> None:
    """Writes the tensors, and each document as text or as JSON. The folder appears only whole."""
    target = local_path(folder, "folder").resolve()
    require(not target.is_file(), f"{target} is a file. Name a new folder.")
    ours = json.loads((target / _MANIFEST).read_bytes()) if (target / _MANIFEST).is_file() else []
    others = sorted({path.name for path in target.glob("*")} - set(ours))
    require(
        not others,
        f"{target} holds {', '.join(others[:3])}, which no export wrote. Name a new folder.",
    )
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".export-", dir=target.parent) as scratch:
        draft = Path(scratch, "new")
        draft.mkdir()
        for name, document in {**documents, **_write_shards(draft, named)}.items():
            text = document if isinstance(document, str) else json.dumps(document, indent=2)
            (draft / name).write_text(text, "utf-8")
        names = sorted([_MANIFEST, *(path.name for path in draft.iterdir())])
        (draft / _MANIFEST).write_text(json.dumps(names), "utf-8")
        if target.exists():
            shutil.move(target, Path(scratch, "old"))
        draft.rename(target)


def _write_shards(folder: Path, named: Iterator[tuple[str, np.ndarray]]) -> dict[str, Any]:
    """Holds one shard in memory at a time. Gives the index, by its name, if there are several."""
    from safetensors.numpy import save_file

    places: dict[str, str] = {}
    shard: dict[str, np.ndarray] = {}

    def flush(file: str) -> None:
        # safetensors makes a file that only its owner can read, whatever the umask.
        (path := folder / file).touch()
        usual_mode = path.stat().st_mode
        save_file(shard, path, metadata={"format": "pt"})
        path.chmod(usual_mode)
        places.update(dict.fromkeys(shard, file))
        shard.clear()

    def next_file() -> str:
        return f"model-{len(set(places.values())) + 1:05}.safetensors"

    for name, tensor in named:
        if sum(each.nbytes for each in shard.values()) >= SHARD_BYTES:
            flush(next_file())
        shard[name] = np.ascontiguousarray(tensor)
    if not places:
        flush(files.WEIGHTS)
        return {}
    flush(next_file())
    return {files.INDEX: {"metadata": {}, "weight_map": places}}
