"""Notices when the user's code, or a run that another started from, has changed.

A run's `fingerprints.json` holds the hashes of both. Deleting it vouches that a change does not
matter.
"""

import ast
import hashlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from softmax_lab import variants
from softmax_lab.errors import InputError, require
from softmax_lab.training.run_folder import RunFolder

FINGERPRINTS = "fingerprints"


def read_fingerprints(folder: RunFolder) -> dict[str, dict[str, str]]:
    """`imports` has each file's name by its hash, and `runs` each earlier run's hash by its key."""
    stored = folder.read(FINGERPRINTS) if (folder.path / f"{FINGERPRINTS}.json").exists() else {}
    return {"imports": {}, "runs": {}} | stored


def of_runs(runs: Mapping[str, str]) -> dict[str, str]:
    """For each of these run folders that has a checkpoint, a hash of the newest."""
    hashes: dict[str, str] = {}
    for key, path in runs.items():
        manifests = RunFolder.at(path).path.glob("checkpoints/*/manifest.json")
        by_step = {int(m.parent.name): m for m in manifests if m.parent.name.isdecimal()}
        hashes |= {key: _hash(by_step[max(by_step)].read_bytes())} if by_step else {}
    return hashes


def write_fingerprints(
    folder: RunFolder, kept: Mapping[str, Any], runs: Mapping[str, str], used: Sequence[str]
) -> None:
    """Stores those that are `kept` from earlier launches, with this launch's files and runs.

    Its files are the imported ones, and those that define a variant in the call strings `used`.
    """
    names = variants.names_in(used)
    imports = kept.get("imports", {}) | _of_users_code(names.__contains__)
    document = {"imports": imports, "runs": kept.get("runs", {}) | of_runs(runs)}
    if any(document.values()):
        folder.write(FINGERPRINTS, document)
    else:
        (folder.path / f"{FINGERPRINTS}.json").unlink(missing_ok=True)


def changed_import(folder: RunFolder) -> str | None:
    """Says which of a run's files has given way to other code. Adding a file changes nothing."""
    then, now = read_fingerprints(folder)["imports"], _of_users_code(lambda _: True)
    gone = [name for digest, name in then.items() if digest not in now]
    if gone and now.keys() - then.keys():
        return f"The file {gone[0]} has changed since the run in {folder.path} began."
    return None


def changed_run(folder: RunFolder, runs: Mapping[str, str]) -> str | None:
    """Says which of the earlier runs is no longer the one that this run started from."""
    then = read_fingerprints(folder)["runs"]
    for key, digest in of_runs(runs).items():
        if then.get(key, digest) != digest:
            return f"The run {key}={runs[key]} has changed since the run in {folder.path} began."
    return None


def refuse_change(change: str | None) -> None:
    """Raises the error for a change, if there is one."""
    require(
        not change,
        f"{change} Restore it, or choose another workdir. If the change cannot affect that run, "
        f"delete the run's {FINGERPRINTS}.json.",
    )


def replaced_variants(used: Iterable[str]) -> list[str]:
    """The names in these call strings that mean a user's variant in place of a built-in one."""
    return sorted(variants.names_in(used) & variants.REPLACED)


def require_same_variants(folder: RunFolder, summary: Mapping[str, Any]) -> None:
    """Refuses a name that now means the built-in variant, and meant the user's, or the reverse."""
    then = set(summary["replaced_variants"])
    now = set(
        replaced_variants([folder.trained_config(summary)["task"], *summary["variants"].values()])
    )
    for name in sorted(then ^ now):
        whose, remedy = ("your own", "Give") if name in then else ("the built-in", "Leave out")
        raise InputError(
            f"The run in {folder.path} used {whose} {name}. {remedy} the --import that defines "
            "yours."
        )


def _of_users_code(is_used: Callable[[str], bool]) -> dict[str, str]:
    """The name, by its hash, of each imported file, and of each that defines a variant in use."""
    defining = (file for (_, name), file in variants.USER_CODE.items() if is_used(name))
    return {
        _hash_of_code(code): path.name for path, code in (*variants.IMPORTED.items(), *defining)
    }


def _hash_of_code(code: bytes) -> str:
    """Leaves out line ends, and a config's two functions, whose results are compared anyway."""
    lines = code.splitlines()
    for node in reversed(ast.parse(code).body):
        if isinstance(node, ast.FunctionDef) and node.name in ("get_config", "get_sweep"):
            del lines[node.lineno - 1 : node.end_lineno]
    return _hash(b"\n".join(lines))


def _hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
