"""Whether a launch may resume the run in a folder: its config, data and code must be the same.

A run's `fingerprints.json` holds the hashes of the user's code, and of the earlier runs that it
started from. Deleting it vouches that a change does not matter.
"""

import ast
import contextlib
import contextvars
import dataclasses
import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from softmax_lab import migrations, tasks, variants
from softmax_lab.errors import InputError, require
from softmax_lab.tasks import paths
from softmax_lab.tasks.config import flatten, read_settings
from softmax_lab.tasks.settings import CHANGEABLE, Settings
from softmax_lab.tasks.task import History, Task
from softmax_lab.training.checkpoints import BEST, Checkpoint
from softmax_lab.training.optimizers import SCHEDULES
from softmax_lab.training.run_folder import RunFolder

Summary = Mapping[str, Any]

_RUN_FILES = ("config.json", "fingerprints.json", "metrics.jsonl", "replicas.jsonl", "checkpoints")
# A launch that left neither, as when it ran out of memory at once, does not claim its folder.
_SIGNS_OF_PROGRESS = ("metrics.jsonl", "checkpoints")


def with_earlier_defaults(given: Settings, folder: RunFolder) -> Settings:
    """The settings, with the defaults that the folder's run began under in place of today's."""
    summary = folder.summary()
    if not (summary and _has_progressed(folder, summary)):
        return given
    config = flatten(dataclasses.asdict(given))
    kept = migrations.kept_settings(config, folder.trained_config(summary), summary)
    return read_settings(config, kept) if kept else given


def _has_progressed(folder: RunFolder, summary: Summary) -> bool:
    return bool(summary["step"]) or any((folder.path / n).exists() for n in _SIGNS_OF_PROGRESS)


def earlier_run(given: Settings, folder: RunFolder) -> dict[str, Any] | None:
    """The summary of the run that these settings continue, or None if they begin one."""
    summary = folder.summary()
    if summary is None:
        folder.require_free((*_RUN_FILES, BEST))
    elif _has_progressed(folder, summary):
        _require_same_config(given, folder, summary)
        _require_schedule_left(given, folder, summary)
        refuse_change(changed_import(folder))
        require_same_variants(folder, summary)
        return summary
    return None


def continued_settings(given: Settings, folder: RunFolder, summary: Summary) -> Settings:
    """The settings with the run's filled-in call strings, and with paths that lead to its files."""
    config = flatten(dataclasses.asdict(given))
    found = paths.find(config, folder.path, summary)
    for key in (paths.DATA, *paths.HELD_OUT):
        if key in found and paths.exists(config[key]):
            del found[key]  # The user names this file, so the run's checksum must fit it.
    return read_settings(config, {**summary["variants"], **found})


def has_finished(given: Settings, summary: Summary | None) -> bool:
    """Whether the run has already taken these steps and been scored."""
    return bool(summary and summary["status"] == "finished" and summary["step"] == given.steps)


def require_nothing_lost(
    given: Settings, folder: RunFolder, summary: Summary, checkpoint: Checkpoint | None
) -> None:
    """Refuses to go on where that would replace what the run has logged with less."""
    saved = summary["step"]
    if summary["status"] == "diverged" and not summary["metrics"]:
        period = folder.trained_config(summary)["checkpoint_every"]
        saved = checkpoint.step if checkpoint else (saved - 1) // period * period
    saved = max(saved, checkpoint.step if checkpoint else 0)
    require(
        saved <= given.steps,
        f"The run in {folder.path} is already at step {saved}, past steps={given.steps}. Raise "
        "steps, or choose another workdir.",
    )
    require(
        checkpoint or not saved or has_finished(given, summary),
        f"The run in {folder.path} reached step {saved}, but its checkpoints are gone, and a new "
        "start would overwrite its metrics. Restore them from a copy, or choose another workdir.",
    )


def rebuilt_task(settings: Settings, history: History, folder: RunFolder, summary: Summary) -> Task:
    """The task of a stored run, whose data must be what it was trained on."""
    try:
        task = tasks.build(settings, history)
    except InputError:
        config = flatten(dataclasses.asdict(settings))
        for key in (paths.DATA, *paths.HELD_OUT):
            require(
                not paths.is_path(key, config.get(key)) or paths.exists(config[key]),
                f"The run in {folder.path} was trained on {key}={config.get(key)}, which is not "
                f"there. Give its present path as {key}, in the command or the run's config.json.",
            )
        raise
    if task.facts.get("data_checksum") == summary.get("data_checksum"):
        return task
    was = folder.trained_config(summary).get(paths.DATA)
    now = flatten(dataclasses.asdict(settings)).get(paths.DATA)
    named = f" ({paths.DATA} was {was!r}, now {now!r})" if was != now else ""
    raise InputError(
        f"The data has changed since the run in {folder.path} began{named}, or this release "
        "reads it differently. Restore the data or, in another workdir, start from the run's "
        "weights with init_from."
    )


def _require_same_config(given: Settings, folder: RunFolder, summary: Summary) -> None:
    filled, stored = summary["variants"], read_settings(folder.trained_config(summary))
    new, old = (flatten(dataclasses.asdict(settings)) for settings in (given, stored))
    found = old | paths.find(old, folder.path, summary)

    def same(key: str) -> bool:
        if key in filled and key in new:
            with contextlib.suppress(InputError):  # What is no call string differs from one.
                return variants.parse(new[key]) in map(variants.parse, (old[key], filled[key]))
        if paths.is_path(key, old[key]) and paths.is_path(key, new.get(key)):
            # Data may have been moved. Its checksum then decides, once it has been read.
            moved = (
                key in (paths.DATA, *paths.HELD_OUT)
                and "data_checksum" in summary
                and not paths.exists(found[key])
            )
            same_spelling = paths.tidy(key, old[key]) == paths.tidy(key, new[key])
            return moved or same_spelling or paths.resolved(found[key]) == paths.resolved(new[key])
        return new.get(key) == old[key]

    changed = [key for key in old if key not in CHANGEABLE and not same(key)]
    changes = "; ".join(f"{key} was {old[key]!r}, now {new.get(key)!r}" for key in changed[:5])
    require(
        not changed,
        f"{folder.path} holds a run with a different config ({changes}). Choose another workdir. "
        "To resume, change only steps, devices, weight_shards, microbatches, remat and the *_every "
        "keys.",
    )


def _require_schedule_left(given: Settings, folder: RunFolder, summary: Summary) -> None:
    horizon, schedule = summary["horizon"], SCHEDULES.bind(summary["variants"]["schedule"])
    require(
        given.steps <= horizon or schedule(horizon, horizon) > 1e-7,
        f"The schedule of the run in {folder.path} has decayed to zero at step {horizon}, so it "
        f"cannot go on to {given.steps}. Start from its weights in another workdir, with "
        f"--config.init_from={folder.path}",
    )


FINGERPRINTS = "fingerprints"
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
    imports = kept.get("imports", {}) | dict(_imports.get()) | _of_variants(names.__contains__)
    document = {"imports": imports, "runs": kept.get("runs", {}) | of_runs(runs)}
    if any(document.values()):
        folder.write(FINGERPRINTS, document)
    else:
        (folder.path / f"{FINGERPRINTS}.json").unlink(missing_ok=True)


def changed_import(folder: RunFolder) -> str | None:
    """Says which of a run's files has given way to other code. Adding a file changes nothing."""
    then, now = (
        read_fingerprints(folder)["imports"],
        dict(_imports.get()) | _of_variants(lambda _: True),
    )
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
