"""Keeps what a test registers out of the tests after it."""

import pkgutil

from softmax_lab import tasks, variants
from softmax_lab.cli.list import REGISTRIES


def restore_afterwards(monkeypatch):
    """When the patch is undone, every registry is as it was."""
    for registry in (tasks.TASKS, *map(pkgutil.resolve_name, REGISTRIES.values())):
        monkeypatch.setattr(registry, "_functions", dict(registry._functions))
    monkeypatch.setattr(variants, "USER_CODE", dict(variants.USER_CODE))
    monkeypatch.setattr(variants, "REPLACED", set(variants.REPLACED))
