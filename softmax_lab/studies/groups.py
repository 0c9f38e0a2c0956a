"""Reads the runs under a folder, and gathers the seeds of each setting."""

import contextlib
import dataclasses
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from softmax_lab.errors import InputError, require
from softmax_lab.studies.estimates import Estimate, estimate, range_of
from softmax_lab.tasks import paths
from softmax_lab.tasks.config import columns, default_config, flatten
from softmax_lab.tasks.settings import BOOKKEEPING
from softmax_lab.training import fingerprints
from softmax_lab.training.run_folder import RunFolder, read_rows


@dataclasses.dataclass(frozen=True)
class Run:
    """What a report needs of a run folder.

    Attributes:
        columns: The settings that it was trained with, and the arguments of its variants.
        defaults: Those arguments that its config left to the variant.
        hashes: Those of the `--import` files and of the earlier runs that it depends on.
        edit: What its `config.json` misstates, if anything.
    """

    name: str
    path: Path
    seed: int
    columns: Mapping[str, Any]
    summary: Mapping[str, Any]
    defaults: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    hashes: Mapping[str, str] = dataclasses.field(default_factory=dict)
    edit: str | None = None

    def samples(self, value: Any) -> list[Any]:
        """A recorded value, or each of a list that has one for every replica, less the diverged."""
        return list(self.by_replica(value).values())

    def by_replica(self, value: Any) -> dict[int, Any]:
        """`samples`, by the number of their replica."""
        if not isinstance(value, list):
            return {0: value}
        return {i: v for i, v in enumerate(value) if i not in self.summary["diverged_replicas"]}

    def scores(self) -> dict[str, Any]:
        """The recorded value of each final metric, and of each point of a curve as `METRIC@X`."""
        values = self.summary["metrics"] | self.summary.get("replicas", {})
        for tag, curve in self.summary.get("curves", {}).items():
            values |= {f"{tag.partition('_by_')[0]}@{x}": y for x, y in curve.items()}
        return values

    def finals(self) -> dict[str, list[Any]]:
        """The final samples of each metric."""
        values = self.summary["metrics"] | self.summary.get("replicas", {})
        return {metric: self.samples(value) for metric, value in values.items()}


@dataclasses.dataclass(frozen=True)
class Group:
    """The runs that differ only in their seed. `settings` is what sets them apart."""

    settings: Mapping[str, Any]
    runs: Sequence[Run]

    @property
    def finished(self) -> list[Run]:
        """The runs that count towards the means."""
        return [run for run in self.runs if run.summary["status"] == "finished"]

    def counts(self) -> dict[str, int]:
        """How many seeds, replicas included, finished, diverged or are still to finish."""
        lost = sum(len(run.summary.get("diverged_replicas", ())) for run in self.finished)
        seeds = {"finished": -lost, "diverged": lost, "interrupted": 0}
        for run in self.runs:
            seeds[run.summary["status"]] += run.columns.get("replicas") or 1
        return dict(zip(("n", "diverged", "unfinished"), seeds.values(), strict=True))

    def final_metrics(self) -> list[str]:
        """The names of the final metrics."""
        return _unique(metric for run in self.finished for metric in run.finals())

    def samples(self) -> dict[str, dict[tuple[int, int], float]]:
        """Each final metric by seed and replica, and each point of a curve as `METRIC@X`."""
        found: dict[str, dict[tuple[int, int], float]] = {}
        for run in self.finished:
            for metric, value in run.scores().items():
                for replica, y in run.by_replica(value).items():
                    found.setdefault(metric, {})[run.seed, replica] = math.nan if y is None else y
        return found

    def estimates(self) -> dict[str, Estimate]:
        """The mean of each of `samples`."""
        return {m: estimate(own.values(), range_of(m)) for m, own in self.samples().items()}

    def finals(self) -> dict[str, Estimate]:
        """Each final metric."""
        samples = _pool(pair for run in self.finished for pair in run.finals().items())
        return {metric: estimate(own, range_of(metric)) for metric, own in samples.items()}

    def curve(self, tag: str) -> dict[int, Estimate]:
        """A final curve, such as accuracy by length."""
        samples = _pool(
            (int(x), run.samples(y))
            for run in self.finished
            for x, y in run.summary["curves"].get(tag, {}).items()
        )
        return {x: estimate(own, range_of(tag)) for x, own in samples.items()}

    def histories(self) -> dict[str, list[tuple[int, float, Estimate]]]:
        """For each metric, its step, mean training time and value each time that it was logged."""
        logged: dict[tuple[str, int, str], tuple[float, list[Any]]] = {}
        for run in self.finished:
            for file in ("metrics.jsonl", "replicas.jsonl"):  # Replicas replace their mean.
                for row in read_rows(run.path / file):
                    step, seconds = row.pop("step"), row.pop("seconds")
                    logged |= {(m, step, run.name): (seconds, run.samples(row[m])) for m in row}
        times = _pool((key[:2], [seconds]) for key, (seconds, _) in logged.items())
        values = _pool((key[:2], samples) for key, (_, samples) in logged.items())
        histories: dict[str, list[tuple[int, float, Estimate]]] = {}
        for metric, step in sorted(values):
            seconds = sum(times[metric, step]) / len(times[metric, step])
            value = estimate(values[metric, step], range_of(metric))
            histories.setdefault(metric, []).append((step, seconds, value))
        return histories


def find_runs(root: Path) -> tuple[list[Run], dict[str, str]]:
    """The runs under a folder, and by name the reason for each folder that cannot be read."""
    require(root.is_dir(), f"There is no folder {root}.")
    runs, unread = [], {}
    for path in _run_folders(root, set()):
        folder, name = RunFolder(path), str(path.relative_to(root)) if path != root else root.name
        try:
            if (summary := folder.summary()) is None:
                raise InputError("It has not started.")
            runs.append(_read_run(name, folder, summary))
        except InputError as error:
            unread[name] = str(error)
    reason = "".join(f" {name}: {why}" for name, why in list(unread.items())[:1])
    require(runs, f"There is no run to report in {root}.{reason}")
    return runs, unread


def group_runs(runs: Sequence[Run]) -> tuple[list[Group], list[Run]]:
    """The groups in order of their settings, and the runs that only repeat another's seed.

    Runs on other data or with other code are never pooled. Keys such as `devices` count only where
    they were swept.
    """
    runs = with_common_columns(runs)
    keys = [
        key for key in _unique(k for run in runs for k in run.columns) if key not in BOOKKEEPING
    ]
    for key in BOOKKEEPING:
        if _distinct(runs, [*keys, key], seed=True) > _distinct(runs, keys, seed=True):
            keys.append(key)
    runs = [
        dataclasses.replace(
            r, columns={**r.columns, "data_checksum": r.summary.get("data_checksum")}
        )
        for r in runs
    ]
    if _distinct(runs, [*keys, "data_checksum"]) > _distinct(runs, keys):
        keys.append("data_checksum")
    keys = [key for key in keys if _distinct(runs, [key]) > 1]

    seeds: dict[tuple[Any, ...], dict[int, Run]] = {}
    repeats = []
    for run in sorted(runs, key=lambda run: run.summary["status"] != "finished"):
        group = seeds.setdefault(_values(run, keys), {})
        if group.setdefault(run.seed, run) is not run:
            repeats.append(run)
    groups = []
    for values in sorted(seeds, key=lambda values: list(map(_order, values))):
        members = list(seeds[values].values())
        present = [key for key in keys if key in members[0].columns]
        groups.append(Group({key: members[0].columns[key] for key in present}, members))
    return groups, repeats


def all_keys(groups: Sequence[Group]) -> list[str]:
    """Every setting that differs, each argument after its variant."""
    keys = _unique(key for group in groups for key in group.settings)
    stems = _unique(key.partition(".")[0] for key in keys)
    return sorted(keys, key=lambda key: stems.index(key.partition(".")[0]))


def telling_keys(groups: Sequence[Group]) -> list[str]:
    """The settings that differ, less any argument that is only the default of its variant."""

    def tells(key: str) -> bool:
        runs = [group.runs[0] for group in groups if key in group.settings]
        holders = [run.columns for run in runs]
        if len(runs) < len(groups) and any(key not in run.defaults for run in runs):
            return True
        owner = key.rpartition(".")[0]
        pairs = {(held.get(owner), held[key]) for held in holders}
        return len(pairs) > len({name for name, _ in pairs})

    return list(filter(tells, all_keys(groups)))


def _read_run(name: str, folder: RunFolder, summary: Mapping[str, Any]) -> Run:
    trained, filled = folder.trained_config(summary), summary["variants"]
    config = trained
    with contextlib.suppress(InputError):  # The task is a user's own, and is not imported.
        config = flatten(default_config(trained.get("task", "")).to_dict()) | trained
    if "tie_embeddings" in config and not config.get("pretrained"):
        config["tie_embeddings"] = bool(config["tie_embeddings"])  # None and False are alike.
    every = columns(config, filled)
    given = columns(config, {key: config.get(key, filled[key]) for key in filled})
    defaults = {key: value for key, value in every.items() if key not in given}
    is_extended = summary.get("horizon", config["steps"]) != config["steps"]
    if is_extended and filled["schedule"] != "constant(warmup=0.0)":
        every["horizon"] = summary["horizon"]  # It was extended under its first schedule.
    stored = fingerprints.read_fingerprints(folder)
    hashes = {f"--import={file}": digest for digest, file in stored["imports"].items()}
    seed, edit = config["seed"], folder.edit_of_config(trained)
    return Run(name, folder.path, seed, every, summary, defaults, hashes | stored["runs"], edit)


def with_common_columns(runs: Sequence[Run]) -> list[Run]:
    """The runs, with equal columns wherever only the spelling or the release differs.

    One file gets one name. An argument that a variant gained after a run was made gets its default,
    as a later run shows it. The hash of a file or an earlier run is a column if it has changed.
    """
    spellings: dict[Any, str] = {}
    defaults = {_argument(run, key): value for run in runs for key, value in run.defaults.items()}
    hashes: dict[str, list[str]] = {}
    found = []
    for run in runs:
        own = dict(run.columns)
        for key in (key for key, value in own.items() if paths.is_path(key, value)):
            content = run.summary.get("data_checksum") if key == paths.DATA else run.hashes.get(key)
            path = paths.tidy(key, own[key])
            own[key] = spellings.setdefault((Path(path).name, content), path) if content else path
        gained = {k: v for (k, variant), v in defaults.items() if _argument(run, k)[1] == variant}
        marks = {f"{k}={own[k]}" if k in own else k: digest for k, digest in run.hashes.items()}
        for name, digest in marks.items():
            hashes.setdefault(name, []).append(digest)
        found.append((run, own | {k: v for k, v in gained.items() if k not in own}, marks))
    changed = [name for name, digests in hashes.items() if len(set(digests)) > 1]
    return [
        dataclasses.replace(run, columns=own | {n: marks[n][:8] for n in changed if n in marks})
        for run, own, marks in found
    ]


def _argument(run: Run, key: str) -> tuple[str, Any]:
    """An argument's column, and the task and the variant that it belongs to in this run."""
    return key, (run.columns.get("task"), run.columns.get(key.rpartition(".")[0]))


def _run_folders(folder: Path, seen: set[Path]) -> Iterator[Path]:
    """Follows links, so that a folder of links can gather runs from several places."""
    if folder.resolve() in seen:
        return
    seen.add(folder.resolve())
    if any((folder / name).exists() for name in ("summary.json", "point.json")):
        yield folder
    for child in sorted(folder.glob("*")):
        if child.is_dir():
            yield from _run_folders(child, seen)


def _pool(samples: Iterable[tuple[Any, list[Any]]]) -> dict[Any, list[Any]]:
    pooled: dict[Any, list[Any]] = {}
    for key, values in samples:
        pooled.setdefault(key, []).extend(values)
    return pooled


def _unique(keys: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(keys))


def _values(run: Run, keys: Sequence[str]) -> tuple[Any, ...]:
    return tuple(run.columns.get(key, ...) for key in keys)


def _distinct(runs: Sequence[Run], keys: Sequence[str], *, seed: bool = False) -> int:
    return len({(_values(run, keys), seed and run.seed) for run in runs})


def _order(value: Any) -> tuple[int, float, str]:
    return (0, value, "") if isinstance(value, int | float) else (1, 0, str(value))
