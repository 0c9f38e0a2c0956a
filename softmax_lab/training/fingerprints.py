"""What a run depends on beside its config and its data: the user's code, and earlier runs.

A run's `fingerprints.json` holds their hashes. Deleting it vouches that a change does not matter.
"""

import ast
import contextlib
import contextvars
import hashlib
import pkgutil
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from softmax_lab import variants
from softmax_lab.errors import require
from softmax_lab.training.run_folder import RunFolder

NAME = "fingerprints"
_REGISTRIES = {
    "head": "softmax_lab.heads.registry:HEADS",
    "attention.scaling": "softmax_lab.attention:SCALINGS",
    "attention.normalizer": "softmax_lab.attention:NORMALIZERS",
    "language": "softmax_lab.formal.languages:LANGUAGES",
}
"""By config key, the registries in which a user's name may replace a later built-in one."""

_imports: contextvars.ContextVar[Sequence[tuple[str, str]]] = contextvars.ContextVar(
    "imports", default=()
)


@contextlib.contextmanager
def importing(sources: Mapping[Path, bytes]) -> Iterator[None]:
    """Within this context, runs depend on these files of the user's."""
    hashes = [(_hash_of_code(code), path.name) for path, code in sources.items()]
    token = _imports.set(hashes)
    try:
        yield
    finally:
        _imports.reset(token)


def read(folder: RunFolder) -> dict[str, dict[str, str]]:
    """`imports` has each file's name by its hash, and `runs` each earlier run's hash by its key."""
    stored = folder.read(NAME) if (folder.path / f"{NAME}.json").exists() else {}
    return {"imports": {}, "runs": {}} | stored


def of_runs(runs: Mapping[str, str]) -> dict[str, str]:
    """For each of these run folders that has a checkpoint, a hash of the newest."""
    hashes: dict[str, str] = {}
    for key, path in runs.items():
        manifests = RunFolder.at(path).path.glob("checkpoints/*/manifest.json")
        by_step = {int(m.parent.name): m for m in manifests if m.parent.name.isdecimal()}
        hashes |= {key: _hash(by_step[max(by_step)].read_bytes())} if by_step else {}
    return hashes


def write(
    folder: RunFolder, kept: Mapping[str, Any], runs: Mapping[str, str], used: Sequence[str]
) -> None:
    """Stores those that are `kept` from earlier launches, with this launch's files and runs.

    Its files are the imported ones, and those that define a variant in the call strings `used`.
    """
    names = set(re.findall(r"\w+", " ".join(used)))
    imports = kept.get("imports", {}) | dict(_imports.get()) | _of_variants(names.__contains__)
    document = {"imports": imports, "runs": kept.get("runs", {}) | of_runs(runs)}
    if any(document.values()):
        folder.write(NAME, document)
    else:
        (folder.path / f"{NAME}.json").unlink(missing_ok=True)


def changed_import(folder: RunFolder) -> str | None:
    """Says which of a run's files has given way to other code. Adding a file changes nothing."""
    then, now = read(folder)["imports"], dict(_imports.get()) | _of_variants(lambda _: True)
    gone = [name for digest, name in then.items() if digest not in now]
    if gone and now.keys() - then.keys():
        return f"The file {gone[0]} has changed since the run in {folder.path} began."
    return None


def changed_run(folder: RunFolder, runs: Mapping[str, str]) -> str | None:
    """Says which of the earlier runs is no longer the one that this run started from."""
    then = read(folder)["runs"]
    for key, digest in of_runs(runs).items():
        if then.get(key, digest) != digest:
            return f"The run {key}={runs[key]} has changed since the run in {folder.path} began."
    return None


def refuse(change: str | None) -> None:
    """Raises the error for a change, if there is one."""
    require(
        not change,
        f"{change} Restore it, or choose another workdir. If the change cannot affect that run, "
        f"delete the run's {NAME}.json.",
    )


def own_variants(filled: Mapping[str, str]) -> list[str]:
    """The config keys whose variants are the user's, though a built-in one has the same name."""
    return [key for key, (_, is_own) in _contested(filled).items() if is_own]


def require_same_variants(folder: RunFolder, summary: Mapping[str, Any]) -> None:
    """Refuses a name that now means the built-in variant, and meant the user's, or the reverse."""
    for key, (name, is_own) in _contested(summary["variants"]).items():
        # The first release's runs have no such entry, and it had none of these built in.
        was_own = key in summary.get("own_variants", [key])
        require(
            is_own == was_own,
            f"The run in {folder.path} used {'your own' if was_own else 'the built-in'} "
            f"{key}={name}. {'Give' if was_own else 'Leave out'} the --import that defines yours.",
        )


def _contested(filled: Mapping[str, str]) -> dict[str, tuple[str, bool]]:
    found = {}
    for key in _REGISTRIES.keys() & filled.keys():
        registry, name = pkgutil.resolve_name(_REGISTRIES[key]), variants.parse(filled[key]).name
        if name in registry.later_names():
            found[key] = name, not registry.is_built_in(name)
    return dict(sorted(found.items()))


def _of_variants(is_used: Callable[[str], bool]) -> dict[str, str]:
    """The name, by its hash, of each file that defines one of the user's variants."""
    files = (file for (_, name), file in variants.USER_CODE.items() if is_used(name))
    return {_hash_of_code(code): path.name for path, code in files}


def _hash_of_code(code: bytes) -> str:
    """Leaves out line ends, and a config's two functions, whose results are compared anyway."""
    lines = code.splitlines()
    for node in reversed(ast.parse(code).body):
        if isinstance(node, ast.FunctionDef) and node.name in ("get_config", "get_sweep"):
            del lines[node.lineno - 1 : node.end_lineno]
    return _hash(b"\n".join(lines))


def _hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
