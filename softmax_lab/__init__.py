"""Fast softmax layers for JAX, and a lab that trains and compares them.

The names here load on first use, so that `import softmax_lab.heads` brings in JAX and little else.
"""

import importlib
import pkgutil
from typing import TYPE_CHECKING, Any

from softmax_lab._version import __version__ as __version__

if TYPE_CHECKING:
    from softmax_lab.head_file import load_head, save_head
    from softmax_lab.models.body import Body
    from softmax_lab.studies.random_search import random_search
    from softmax_lab.studies.records import read_runs
    from softmax_lab.tasks import register_model, register_task
    from softmax_lab.tasks.config import default_config, load_config
    from softmax_lab.tasks.sequences.example import Example
    from softmax_lab.tasks.sequences.generators import register_generator
    from softmax_lab.tasks.settings import Settings
    from softmax_lab.tasks.task import Evaluation, Task
    from softmax_lab.trained import load_model
    from softmax_lab.training.run import train

__all__ = [
    "Body",
    "Evaluation",
    "Example",
    "Settings",
    "Task",
    "default_config",
    "load_config",
    "load_head",
    "load_model",
    "random_search",
    "read_runs",
    "register_generator",
    "register_model",
    "register_task",
    "save_head",
    "train",
]

_MODULES = ("attention", "formal", "heads", "linen", "optim")
_HOMES = {
    "Body": "models.body",
    "Evaluation": "tasks.task",
    "Example": "tasks.sequences.example",
    "Settings": "tasks.settings",
    "Task": "tasks.task",
    "default_config": "tasks.config",
    "load_config": "tasks.config",
    "load_head": "head_file",
    "load_model": "trained",
    "random_search": "studies.random_search",
    "read_runs": "studies.records",
    "register_generator": "tasks.sequences.generators",
    "register_model": "tasks",
    "register_task": "tasks",
    "save_head": "head_file",
    "train": "training.run",
}


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return importlib.import_module(f"{__name__}.{name}")
    if name in _HOMES:
        return pkgutil.resolve_name(f"{__name__}.{_HOMES[name]}:{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, *_MODULES, "__version__"]
