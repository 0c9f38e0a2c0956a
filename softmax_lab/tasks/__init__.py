"""Tasks: what a config trains. A built-in one is imported only when a config names it."""

import dataclasses
import inspect
import pkgutil
from collections.abc import Callable
from typing import Any

from softmax_lab.errors import require
from softmax_lab.models import CONTEXT
from softmax_lab.tasks.model_setup import build_model, model_variants
from softmax_lab.tasks.settings import Settings
from softmax_lab.tasks.task import History, SavedRun, Task
from softmax_lab.variants import Registry


@dataclasses.dataclass(frozen=True)
class TaskType:
    """A value of `config.task`: the arguments of `register_task`, or where each is to be found."""

    settings: type[Settings] | str
    build: Callable[..., Task] | str
    models: Registry[Any] | str
    load: Callable[[SavedRun], Any] | str | None = None

    def __call__(self, settings: Settings, history: History) -> Task:
        build, given = _resolve(self.build), dict[str, Any](settings=settings, history=history)
        wanted, variants = inspect.signature(build).parameters, {}
        if "model" in wanted:
            given["model"] = build_model(_resolve(self.models), settings)
            variants = model_variants(_resolve(self.models), settings)
        task = build(**{key: value for key, value in given.items() if key in wanted})
        require(isinstance(task, Task), f"The task {settings.task}'s build must return a Task.")
        return dataclasses.replace(task, variants={**variants, **task.variants})


TASKS: Registry[Task] = Registry(
    "task",
    {
        "language_model": TaskType(
            "softmax_lab.tasks.language_model:LanguageModelSettings",
            "softmax_lab.tasks.language_model:build",
            "softmax_lab.models:BODIES",
            "softmax_lab.tasks.language_model:LanguageModel.from_run",
        ),
        "formal_language": TaskType(
            "softmax_lab.tasks.formal.settings:FormalSettings",
            "softmax_lab.tasks.formal.classification:build",
            "softmax_lab.tasks.formal.classifier_models:MODELS",
            "softmax_lab.tasks.formal.loaded:LanguageClassifier",
        ),
        "scratchpad": TaskType(
            "softmax_lab.tasks.formal.scratchpad:ScratchpadSettings",
            "softmax_lab.tasks.formal.scratchpad:build",
            "softmax_lab.tasks.formal.scratchpad:MODELS",
            "softmax_lab.tasks.formal.loaded:ScratchpadWriter",
        ),
        "translation": TaskType(
            "softmax_lab.tasks.translation:TranslationSettings",
            "softmax_lab.tasks.translation:build",
            "softmax_lab.models.encoder_decoder:MODELS",
            "softmax_lab.tasks.translation:Translator.from_run",
        ),
        "sequences": TaskType(
            "softmax_lab.tasks.sequences.task:SequenceSettings",
            "softmax_lab.tasks.sequences.task:build",
            "softmax_lab.tasks.sequences.networks:MODELS",
            "softmax_lab.tasks.sequences.loaded:SequenceModel",
        ),
        "next_item": TaskType(
            "softmax_lab.tasks.next_item.settings:NextItemSettings",
            "softmax_lab.tasks.next_item.task:build",
            "softmax_lab.tasks.next_item.settings:MODELS",
            "softmax_lab.tasks.next_item.recommender:Recommender.from_run",
        ),
    },
)


def register_task(
    name: str,
    settings: type[Settings],
    build: Callable[..., Task],
    *,
    load: Callable[[SavedRun], Any] | None = None,
) -> None:
    """Adds a value of `config.task`. Give it models with `register_model(..., task=name)`.

    Args:
        name: A Python identifier.
        settings: A frozen dataclass that extends `Settings`. Its fields are the config's keys, and
            each needs a default.
        build: Returns the `Task`. It is given those of `settings`, `model` (what the constructor
            that `settings.model` names returns) and `history` that it has parameters for.
        load: `saved -> a trained model`, from a run's `saved.settings` and `saved.params`.
            `load_model` returns that model. The command `generate` calls its `generate(prompt)`,
            with those of `length`, `temperature` and `seed` that it has parameters for, and with
            `top_k`, `top_p` and `shortlist` if they are given. `evaluate --text` calls its
            `evaluate_text(path)`, for a dict of metrics, with `encoding` if that flag is given.
    """
    require(
        isinstance(settings, type)
        and issubclass(settings, Settings)
        and "__dataclass_fields__" in vars(settings),
        f"The task {name!r} needs a subclass of softmax_lab.Settings that is decorated with "
        "@dataclasses.dataclass(frozen=True, kw_only=True).",
    )
    require(callable(build), f"The task {name!r} needs a function that builds it, not {build!r}.")
    for key, parameter in inspect.signature(build).parameters.items():
        require(
            key in ("settings", "model", "history") or parameter.default is not parameter.empty,
            f"A task's build is given settings, model and history by name, but not {key}.",
        )
    TASKS.register(name, TaskType(settings, build, Registry("model", {}, context=CONTEXT), load))


def register_model(
    name: str, constructor: Callable[..., Any], *, task: str = "language_model"
) -> None:
    """Adds a value of `config.model` for one task: `constructor(*, options)` returns the model.

    It is also given the config's `attention`, `dtype` and `remat`, and the whole `settings`, if it
    has parameters of those names. A Flax module's class will do, if its options have defaults.
    docs/extending.md says what each task asks of its models.
    """
    models(task).register(name, constructor)


def settings_class(task: str) -> type[Settings]:
    """The class whose fields are this task's config keys."""
    return _resolve(_kind(task).settings)


def purpose(task: str) -> str:
    """The first line of the docstring of the task's module or, for a user's task, of its build."""
    build = _resolve(_kind(task).build)
    source = inspect.getmodule(build) if TASKS.is_built_in(task) else build
    return (inspect.getdoc(source) or "").partition("\n")[0]


def models(task: str) -> Registry[Any]:
    """What this task's `model` may name."""
    return _resolve(_kind(task).models)


def build(settings: Settings, history: History) -> Task:
    """The task that the settings describe."""
    return _kind(settings.task)(settings, history)


def load(saved: SavedRun) -> Any:
    """A run's trained model, or None if its task has no such thing."""
    function = _resolve(_kind(saved.settings.task).load)
    return function and function(saved)


def ability(saved: SavedRun, method: str, *, refusal: str) -> Callable[..., Any]:
    """A method of a run's trained model. `refusal` says what a task without it cannot do."""
    found: Any = getattr(load(saved), method, None)
    require(found, f"That run's task is {saved.settings.task}, which {refusal}.")
    return found


def _kind(task: str) -> Any:
    return TASKS.function(task)


def _resolve(value: Any) -> Any:
    return pkgutil.resolve_name(value) if isinstance(value, str) else value
