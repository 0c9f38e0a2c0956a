"""Tasks: what a config trains. Each is imported only when a config names it."""

import pkgutil
from typing import NamedTuple

from softmax_lab.errors import unknown
from softmax_lab.tasks.settings import Settings
from softmax_lab.tasks.task import History, Task


class Kind(NamedTuple):
    """Where a task's `Settings` subclass and its `build` function are, each as `module:name`."""

    settings: str
    build: str


KINDS: dict[str, Kind] = {
    # One entry for each value of `config.task`.
    "language_model": Kind(
        "softmax_lab.tasks.language_model:LanguageModelSettings",
        "softmax_lab.tasks.language_model:build",
    ),
    "formal_language": Kind(
        "softmax_lab.tasks.formal_language:FormalSettings",
        "softmax_lab.tasks.formal_language:build",
    ),
    "scratchpad": Kind(
        "softmax_lab.tasks.scratchpad:ScratchpadSettings", "softmax_lab.tasks.scratchpad:build"
    ),
    "translation": Kind(
        "softmax_lab.tasks.translation:TranslationSettings", "softmax_lab.tasks.translation:build"
    ),
}


def settings_class(task: str) -> type[Settings]:
    """The class whose fields are this task's config keys."""
    if task not in KINDS:
        raise unknown("task", task, KINDS)
    return pkgutil.resolve_name(KINDS[task].settings)


def build(settings: Settings, history: History) -> Task:
    """The task that the settings describe."""
    return pkgutil.resolve_name(KINDS[settings.task].build)(settings, history)
