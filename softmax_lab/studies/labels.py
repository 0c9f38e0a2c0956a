"""Short names for groups of runs: in legends, over panels, and for what they all share."""

from collections.abc import Mapping, Sequence
from typing import Any

from softmax_lab import variants
from softmax_lab.studies.groups import Group, Run, telling_keys
from softmax_lab.tasks.formal.settings import DRAWING_KEYS
from softmax_lab.tasks.settings import BOOKKEEPING

LINES_IN_A_PANEL = 10
_MOST_PANELS = 16
PROBLEM_KEYS = ("task", "language", "generator", "data.source")
"""Scores on different problems get different panels."""


def label(settings: Mapping[str, Any], *, with_keys: bool) -> str:
    """Settings in a line, as `tree(arity=8), learning_rate=0.1`. A name may stand for itself."""
    return ", ".join(
        str(value) if _is_a_name(value) and not with_keys else f"{key}={value}"
        for key, value in with_call_strings(settings).items()
    )


def shared_settings(runs: Sequence[Run]) -> list[str]:
    """Each `key=value` that every run has, but for those that have no effect on what it learns."""
    first = runs[0].columns
    shared = {
        key: value
        for key, value in first.items()
        if key not in (*BOOKKEEPING, "data_checksum") and value != ""
        if all(run.columns.get(key, ...) == value for run in runs)
    }
    if first.get("task") == "formal_language":
        from_files = any(run.columns.get("data.source") for run in runs)
        unused = DRAWING_KEYS if from_files else ("data",)
        shared = {k: v for k, v in shared.items() if k.partition(".")[0] not in unused}
    return [f"{key}={value}" for key, value in with_call_strings(shared).items()]


def panels_and_labels(groups: Sequence[Group]) -> list[tuple[str, str]]:
    """For each group, the title of its panel and the label of its line.

    Settings go into the titles until a panel has few lines. A label names only what differs within
    some panel. No two groups get the same pair.
    """
    keys = telling_keys(groups)
    splits = [key for key in PROBLEM_KEYS if key in keys]
    if len(_split(groups, splits)) > min(_MOST_PANELS, len(groups) - 1):
        splits = []
    while (most := max(map(len, _split(groups, splits)))) > LINES_IN_A_PANEL:
        options = {key: _split(groups, [*splits, key]) for key in keys}
        helpful = [
            key
            for key, panels in options.items()
            if len(panels) <= min(_MOST_PANELS, len(groups) / 2)
            and max(map(len, panels)) <= 0.75 * most
        ]
        if not helpful:
            break
        splits.append(min(helpful, key=lambda key: len(options[key])))
    within = {key for panel in _split(groups, splits) for key in telling_keys(panel)}
    short = _without_common_folders(groups)
    return [
        (
            label({k: own[k] for k in splits if own.get(k, "") != ""}, with_keys=True),
            label({k: own[k] for k in own if k in within}, with_keys=False),
        )
        for own in short
    ]


def _split(groups: Sequence[Group], keys: Sequence[str]) -> list[list[Group]]:
    panels: dict[tuple[Any, ...], list[Group]] = {}
    for group in groups:
        panels.setdefault(tuple(group.settings.get(key) for key in keys), []).append(group)
    return list(panels.values())


def _without_common_folders(groups: Sequence[Group]) -> list[dict[str, Any]]:
    """Each group's settings, with a path cut to where it parts from the others."""
    short = [dict(group.settings) for group in groups]
    for key in {key for own in short for key in own}:
        texts = [own for own in short if isinstance(own.get(key), str) and own[key]]
        while len({own[key].partition("/")[0] for own in texts}) == 1 and all(
            "/" in own[key] for own in texts
        ):
            for own in texts:
                own[key] = own[key].partition("/")[2]
    return short


def with_call_strings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings, with each argument moved into the call string of its variant."""
    folded = dict(settings)
    for key in sorted(settings, key=lambda key: -key.count(".")):
        owner, _, argument = key.rpartition(".")
        if _is_a_name(folded.get(owner)):
            folded[owner] = variants.with_argument(folded[owner], [argument], folded.pop(key))
    return folded


def _is_a_name(value: Any) -> bool:
    return isinstance(value, str) and variants.is_nested(value)
