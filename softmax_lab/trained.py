"""Opens a trained model, to use it or to evaluate it again. No code in its folder is run."""

import dataclasses
import inspect
import os
from collections.abc import Mapping
from typing import Any

import jax

from softmax_lab import tasks
from softmax_lab.errors import require
from softmax_lab.tasks import overrides as overriding
from softmax_lab.tasks.language_model import (
    LanguageModel,
    LanguageModelSettings,
    pretrained,
    restoring,
)
from softmax_lab.tasks.language_model.loaded import LoadedModel
from softmax_lab.tasks.task import BY_POSITION, Evaluation, History, Params, SavedRun, Task, points
from softmax_lab.training import resuming, run_folder
from softmax_lab.training.memory import explaining_memory
from softmax_lab.training.resuming import load_run, open_run, require_checkpoint
from softmax_lab.training.run_folder import RunFolder, to_plain


def load_model(
    source: str | os.PathLike[str],
    overrides: Mapping[str, Any] | None = None,
    *,
    checkpoint: str | None = None,
    replica: int | None = None,
) -> Any:
    """A trained model of any task, ready to use. No code in its folder is run.

    Args:
        source: A run folder, a Hugging Face folder of safetensors, or a model's name on that hub.
            GPT-2, Llama, Mistral, Qwen2, Qwen3, Gemma 2 and Gemma 3 are implemented.
        overrides: Settings to use in place of the model's own, by dotted key, such as
            `{"attention.scaling": "log_n"}`. These can change: `context`, `dtype`, `remat`,
            `microbatches`, `attention.*` and the options under `model` that have no weights.
        checkpoint: For a run folder, `last`, or `best` for its best validation score. By default a
            recommender takes its best, and any other model its last.
        replica: For a run that trained several seeds at once, which of them. By default the first.

    Raises:
        ValueError: If there is no such model, or it needs something that is not implemented.
    """
    require(
        overrides is None or hasattr(overrides, "items"),
        f'overrides must be a dict such as {{"context": 512}}, not a {type(overrides).__name__}.',
    )
    folder = RunFolder.at(source).path
    if os.path.exists(folder / "summary.json"):  # noqa: PTH110 (never raises)
        saved = open_run(source, checkpoint)
    else:
        require(
            checkpoint in ("last", None), f"{source} is no run, so it has no checkpoint to choose."
        )
        saved = pretrained.as_run(source)
    saved = overridden(saved, overrides)
    model = tasks.load(saved if replica is None else _only_replica(saved, replica))
    require(
        model is not None,
        f"The task {saved.settings.task} has no model to load. Give register_task a `load`.",
    )
    return LoadedModel(model) if isinstance(model, LanguageModel) else model


def _only_replica(saved: SavedRun, replica: int) -> SavedRun:
    count = getattr(saved.settings, "replicas", None)
    require(count, f"The task {saved.settings.task} has no replicas.")
    require(
        replica in range(count or 0),
        f"The run has {count} replicas, counted from 0, not {replica!r}.",
    )
    params = jax.tree.map(lambda leaf: leaf[replica : replica + 1], saved.params)
    return dataclasses.replace(saved, params=params)


def overridden(saved: SavedRun, overrides: Mapping[str, Any] | None) -> SavedRun:
    """A run of any task under other settings, with parameters that fit them."""
    if not overrides:
        return saved
    before, after = saved.settings, overriding.changed_settings(saved.settings, overrides)
    changed = dataclasses.replace(saved, settings=after)
    if isinstance(before, LanguageModelSettings):  # This needs no corpus.
        params = saved.params | restoring.fitted_body(saved.params, before, after)
        return dataclasses.replace(changed, params=params)
    task = tasks.build(after, History(changed, open_run))

    def init(key: Any) -> Any:
        replicas = task.replicas
        return jax.vmap(task.init)(jax.random.split(key, replicas)) if replicas else task.init(key)

    params = overriding.fitted_params(saved.params, init, before, after)
    return dataclasses.replace(changed, params=params)


def evaluate(
    workdir: str | os.PathLike[str],
    overrides: Mapping[str, Any] | None = None,
    checkpoint: str | None = None,
    stride: int | None = None,
) -> dict[str, Any]:
    """The final evaluation's metrics, from a run's `last` or `best` checkpoint.

    `overrides` are as for `load_model`.
    """
    folder = RunFolder.at(workdir)
    summary, chosen = require_checkpoint(folder, checkpoint)
    saved = load_run(folder, summary, chosen)
    with explaining_memory(saved.settings):
        saved = overridden(saved, overrides)
        task = resuming.rebuilt_task(saved.settings, History(saved, open_run), folder, summary)
        found = _final_evaluation(task, jax.device_put(saved.params), stride)
    return _plain(found, chosen.read("tally")["tally"]["diverged_at"] > 0)


def evaluate_pretrained(
    source: str, overrides: Mapping[str, Any], stride: int | None = None
) -> dict[str, Any]:
    """The metrics that a run on the corpus of the `data.*` overrides would have before training."""
    data = {key: value for key, value in overrides.items() if key.startswith("data.")}
    saved = pretrained.as_run(source, data)
    with explaining_memory(saved.settings):
        saved = overridden(saved, {k: v for k, v in overrides.items() if k not in data})
        task = tasks.build(saved.settings, History(saved, open_run))
        return _plain(_final_evaluation(task, saved.params, stride), diverged=False)


def _final_evaluation(task: Task, params: Params, stride: int | None) -> Evaluation:
    if stride is None:
        return task.evaluate(params, True)
    require(
        "stride" in inspect.signature(task.evaluate).parameters, "--stride needs a language model."
    )
    return task.evaluate(params, True, stride=stride)  # type: ignore[call-arg]


def _plain(found: Evaluation, diverged: Any) -> dict[str, Any]:
    diverged = diverged | run_folder.lacks_a_score(found.scalars)
    by_position = points(f"test/{BY_POSITION}", found.curves.get(f"test/{BY_POSITION}", {}))
    return to_plain(run_folder.split_replicas({**found.scalars, **by_position}, diverged)[0])
