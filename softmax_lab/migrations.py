"""Fills in what earlier releases' run folders and head files lack. No other file knows of those."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from softmax_lab import variants

_EARLIER_VALUES = {"data.holdout": "last", "tie_embeddings": False}
"""The settings whose default has changed, each with the value that earlier runs had."""
_DEFAULTS = {"data.holdout": "hash", "tie_embeddings": None}
_BUILT_IN_AFTER_40595B7 = {
    "attention.scaling": {"fixed", "adaptive_scalable", "power_n"},
    "attention.normalizer": {"softpick"},
    "language": {"majority", "even_pairs", "cycle_navigation", "modular_arithmetic", "dyck"},
}
_BUILT_IN_AFTER_25CF856 = {
    "attention.normalizer": {"stick_breaking"},
    "generator": {"reverse", "flip_flop"},
    "model": {"hard_alibi", "scale_invariant", "forgetting"},
    "task": {"next_item"},
}
"""By config key, the names that meant a user's own variant in a run of that commit."""


def summary(stored: Mapping[str, Any], read_config: Callable[[], Any]) -> dict[str, Any]:
    """A stored summary in today's form.

    Its entry `earlier_defaults` holds the settings that the run keeps where a config leaves them at
    today's default, so that the command which began the run still resumes it.
    """
    found = {"earlier_defaults": dict(_EARLIER_VALUES), **stored}
    if "config" not in found:
        found["config"] = read_config()
    if "replaced_variants" not in found:
        found["replaced_variants"] = _replaced_variants(found)
    return _with_lost_scores(found) if found["status"] == "finished" else found


def config(stored: Mapping[str, Any], summary: Mapping[str, Any]) -> dict[str, Any]:
    """A run's flat config, with the `data.*` keys that it lacks at their earlier values."""
    earlier = summary.get("earlier_defaults", _EARLIER_VALUES)
    has_files = stored.get("task") in ("language_model", "translation", "formal_language")
    lacking = {key: value for key, value in earlier.items() if key.startswith("data.")}
    return (lacking if has_files else {}) | dict(stored)


def kept_settings(
    given: Mapping[str, Any], trained: Mapping[str, Any], summary: Mapping[str, Any]
) -> dict[str, Any]:
    """The earlier defaults that a run was trained with, where a flat config has today's."""
    return {
        key: value
        for key, value in summary["earlier_defaults"].items()
        if given.get(key, ...) == _DEFAULTS[key] and trained.get(key) == value
    }


def head_module(layout: Mapping[str, Any], constructor: Any) -> str | None:
    """The module of a stored head's class. Where none is stored, that of its constructor."""
    if "origin" in layout:
        return str(layout["origin"]["path"]).partition(":")[0]
    return getattr(constructor, "__module__", None)


def _replaced_variants(summary: Mapping[str, Any]) -> list[str]:
    filled = {"task": summary["config"].get("task", ""), **summary["variants"]}
    names = {variants.parse(filled[key]).name for key in summary.get("own_variants", ())}
    later = [_BUILT_IN_AFTER_25CF856] + [_BUILT_IN_AFTER_40595B7] * ("own_variants" not in summary)
    for key, added in (item for each in later for item in each.items()):
        names |= added & variants.names_in([filled.get(key, "")])
    return sorted(names)


def _with_lost_scores(summary: dict[str, Any]) -> dict[str, Any]:
    """Counts a final score that is null as divergence, which the first release did not."""
    replicas, means = summary.get("replicas", {}), summary["metrics"]
    lost = [
        name
        for name, mean in means.items()
        if name.startswith(("valid/", "test/")) and mean is None
    ]
    if not lost:
        return summary
    if replicas.keys() >= set(lost):
        by_replica = enumerate(zip(*(replicas[name] for name in lost), strict=True))
        diverged = [index for index, scores in by_replica if None in scores]
        if len(diverged) < len(replicas[lost[0]]):
            sound = {
                name: np.delete(np.array(replicas[name], float), diverged) for name in replicas
            }
            means = means | {
                name: None if np.isnan(values.mean()) else float(values.mean())
                for name, values in sound.items()
            }
            return summary | {"metrics": means, "diverged_replicas": diverged}
    return summary | {"status": "diverged"}
