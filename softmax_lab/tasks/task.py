"""What the training loop knows of a task."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from softmax_lab.tasks.settings import Settings

Params = dict[str, Any]
"""Nested dicts of arrays."""
BY_POSITION = "perplexity_by_position"
"""The curve whose points `evaluate` reports among the metrics."""


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """What one evaluation found.

    Attributes:
        scalars: A number for each metric or, with replicas, an array with one for each replica.
        curves: For each name, a value (or one for each replica) at each x, such as accuracy by
            length. The final ones are kept in `summary.json`.
        images: Grey-scale pictures, `[height, width]` within [0, 1].
        texts: Plain text, such as a generated sample.
    """

    scalars: Mapping[str, Any]
    curves: Mapping[str, Mapping[int, Any]] = dataclasses.field(default_factory=dict)
    images: Mapping[str, np.ndarray] = dataclasses.field(default_factory=dict)
    texts: Mapping[str, str] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Task:
    """A small record of functions. All but `evaluate` are traced, and see one replica.

    Attributes:
        init: `key -> params`.
        batch: `(constants, key, step) -> batch`, drawn on the device. Steps count from 0, and each
            has a key of its own. Each leaf leads with the batch axis.
        loss_and_grad: `(constants, params, carry, batch, key) -> (loss, grads, carry)`. A gradient
            may be an `optim.RowGrad`.
        evaluate: `(params, final) -> Evaluation`. With replicas, `params` leads with their axis.
            `final` is true once, after the last step.
        tokens_per_step: Tokens that one step reads, over all replicas.
        best_by: A scalar of every evaluation, such as `valid/perplexity`. The weights at its lowest
            value are kept as the best checkpoint. With replicas, their mean decides.
        maximize: Whether the best value of `best_by` is its highest.
        tests_best: Whether the final evaluation is of the best weights, and not of the last.
            Those are then also the ones that the run is loaded with by default.
        read: For data that stays on the host: `draws -> batch`, in NumPy, row by row. `batch` then
            gets no constants and only draws what to read, such as an index for each row.
        loss_weight: `batch -> number`, where the loss is a mean over a varying number of tokens:
            that number. It weights the parts of a batch that `microbatches` makes.
        initial_params: Parameters to start from in place of those of `init`, or a function that
            makes them once they are known to fit. With replicas, each leaf leads with their axis.
        constants: Arrays that the traced functions need, passed as arguments so that they are not
            baked into the program.
        carry: The state that one batch hands to the next, as it is before the first, or a
            function that makes it once it is known to fit. Each leaf leads with the batch axis.
        frozen: Top-level keys of the parameters that are not trained, and have no gradient.
        replicas: Independent seeds to train in one program, or None for one plain model.
        steps_per_call: Steps in one call to the device; more than 1 pays where a step is tiny.
        table_shards: The number of equal blocks into which the rows of `row_sharded` divide.
        row_sharded: Paths of the parameters that are spread by rows over the "vocab" mesh axis.
        variants: The filled-in call string for each config key that holds one. A resumed run's
            settings hold these, so a later release's defaults cannot change it.
        facts: Further entries of `summary.json`. A run does not go on if `data_checksum` changes.
        assets: JSON documents that are kept in the run folder as `NAME.json`.
        tables: Untrained arrays that are kept in each checkpoint.
    """

    init: Callable[[PRNGKeyArray], Params]
    batch: Callable[[Any, PRNGKeyArray, Array], Any]
    loss_and_grad: Callable[[Any, Params, Any, Any, PRNGKeyArray], tuple[Array, Params, Any]]
    evaluate: Callable[[Params, bool], Evaluation]
    tokens_per_step: int
    best_by: str | None = None
    maximize: bool = False
    tests_best: bool = False
    read: Callable[[Any], Any] | None = None
    loss_weight: Callable[[Any], Array] | None = None
    initial_params: Params | Callable[[], Params] | None = None
    constants: Any = ()
    carry: Any = ()
    frozen: tuple[str, ...] = ()
    replicas: int | None = None
    steps_per_call: int = 1
    table_shards: int = 1
    row_sharded: tuple[tuple[str, ...], ...] = ()
    variants: Mapping[str, str] = dataclasses.field(default_factory=dict)
    facts: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    assets: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    tables: Mapping[str, Any] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class SavedRun:
    """A run at one of its checkpoints, as plain data. Its settings hold filled-in call strings."""

    settings: Settings
    params: Params
    facts: Mapping[str, Any]
    assets: Mapping[str, Any]
    tables: Mapping[str, Any]


@dataclasses.dataclass(frozen=True)
class History:
    """The earlier runs that a task may build on.

    Attributes:
        resumed: The run itself, if it is being resumed or evaluated. Its parameters then replace
            those of `Task.init`, and `init_from` is not read again.
        open_run: Reads the run folder that a setting such as `init_from` names.
    """

    resumed: SavedRun | None
    open_run: Callable[[str], SavedRun]


def points(name: str, curve: Mapping[int, Any]) -> dict[str, Any]:
    """A curve as metrics, each named `NAME/X`."""
    return {f"{name}/{x}": y for x, y in curve.items()}


def for_host(values: Any) -> Any:
    """Copies a result to every device of the mesh: a host can fetch only from its own."""
    if jax.sharding.get_abstract_mesh().empty:
        return values
    return jax.lax.with_sharding_constraint(values, jax.sharding.PartitionSpec())
