"""A task small enough to compile in a moment: it fits a table of rows to fixed targets.

Importing this file registers the task. It is also a config file, and a file for `--import`.
"""

import dataclasses
import json
import os
import signal
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import softmax_lab
from softmax_lab import optim, tasks
from softmax_lab.tasks.settings import Settings
from softmax_lab.tasks.task import Evaluation, Task
from softmax_lab.training.resuming import open_run
from softmax_lab.variants import Registry


def table(*, width: int = 3, scale: float = 1.0):
    return width, scale


MODELS = Registry("model", {"table": table})


@dataclasses.dataclass(frozen=True, kw_only=True)
class Data:
    source: str = "toy"
    rows: int = 8


@dataclasses.dataclass(frozen=True, kw_only=True)
class ToySettings(Settings):
    model: str = "table"
    steps: int = 12
    batch_size: int = 4
    learning_rate: float = 0.1
    devices: int = 1
    log_every: int = 2
    eval_every: int = 4
    checkpoint_every: int = 4
    data: Data = Data()
    replicas: int = 0
    steps_per_call: int = 1
    table_shards: int = 1
    freeze_offset: bool = False
    streamed: bool = False
    score_above: float = 1e9
    """Scores are NaN in replicas whose first weight started above this."""
    nan_at: int = -1
    """The step, from 0, at which the loss is NaN where the first weight started above this:"""
    nan_above: float = -1e9


@jax.jit
def _error(params, targets):
    predicted = params["table"]["rows"].sum(-1) + params["offset"][..., None]
    return jnp.mean((predicted - targets) ** 2, -1)


def build(settings, history):
    width, scale = MODELS.bind(settings.model)()
    rows = settings.data.rows
    source = Path(settings.data.source)
    checksum = "toy" if source.name == "toy" else source.read_text()
    targets = np.linspace(-1, 1, rows, dtype=np.float32)

    def init(key):
        weights = scale * jax.random.normal(key, (rows, width))
        empty = jnp.zeros((0, 2))
        return {"table": {"rows": weights, "empty": empty}, "offset": 0.0, "first": weights[0, 0]}

    def batch(targets, key, step):
        ids = jax.random.randint(key, (settings.batch_size,), 0, rows)
        steps = jnp.full(ids.shape, step)
        return (ids, steps) if settings.streamed else (ids, targets[ids], steps)

    def read(drawn):
        return drawn[0], targets[drawn[0]], drawn[1]

    def loss_and_grad(targets, params, carry, batch, key):
        ids, wanted, step = batch
        weights = params["table"]["rows"]
        noise = 0.1 * jax.random.normal(key, ids.shape) + 0.1 * carry

        def loss(gathered, offset):
            errors = gathered.sum(-1) + offset + noise - wanted
            return jnp.mean(errors**2), jnp.tanh(errors)

        differentiate = jax.value_and_grad(loss, (0, 1), has_aux=True)
        (value, carry), (cotangent, offset) = differentiate(weights[ids], params["offset"])
        table = {"rows": optim.embedding_grad(weights, ids, cotangent), "empty": jnp.zeros((0, 2))}
        poisoned = (step[0] == settings.nan_at) & (params["first"] > settings.nan_above)
        return jnp.where(poisoned, jnp.nan, value), {"table": table, "offset": offset}, carry

    evaluations = []

    def evaluate(params, final):
        evaluations.append(final)
        # Faults come from the environment, since a resumed run must have the same config.
        number, _, count = os.environ.get("TOY_SIGNAL", "").partition("@")
        if number and len(evaluations) == int(count):
            os.kill(os.getpid(), getattr(signal, number))
        error = np.where(params["first"] > settings.score_above, np.nan, _error(params, targets))
        if not final:
            return Evaluation({"valid/error": error}, images={"rows": np.eye(3)})
        return Evaluation(
            {"valid/error": error, "test/error": 2 * error},
            curves={"test/error_by_length": {10: error, 100: 3 * error}},
            texts={"sample": "<b>*plain*</b> [red]\x1b[2J"},
        )

    return Task(
        init=init,
        batch=batch,
        read=read if settings.streamed else None,
        loss_and_grad=loss_and_grad,
        evaluate=evaluate,
        tokens_per_step=settings.batch_size,
        constants=targets,
        carry=np.zeros(settings.batch_size, np.float32),
        frozen=("first", "offset") if settings.freeze_offset else ("first",),
        replicas=settings.replicas or None,
        steps_per_call=settings.steps_per_call,
        table_shards=settings.table_shards,
        row_sharded=(("table", "rows"),),
        variants={"model": MODELS.fill(settings.model)},
        facts={
            "vocab_size": rows,
            "data_checksum": checksum,
        },
        assets={"words": ["a", "b"]},
        tables={"order": np.arange(3), "nested": {"none": np.zeros(0, np.int32)}},
    )


def config(**overrides):
    """The toy's config; `data__rows` stands for `data.rows`."""
    return softmax_lab.load_config(
        __file__, {k.replace("__", "."): v for k, v in overrides.items()}
    )


def train(workdir, **overrides):
    return softmax_lab.train(config(**overrides), workdir)


def command(name, workdir, *flags):
    """The arguments of a command that takes the toy's config."""
    return [name, f"--import={__file__}", f"--config={__file__}", f"--workdir={workdir}", *flags]


def contents(folder):
    """Every file under a folder."""
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def edit(file, *, without=(), **entries):
    """Changes entries of a JSON file."""
    document = json.loads(file.read_text()) | entries
    file.write_text(json.dumps({key: document[key] for key in document if key not in without}))


def record(workdir):
    """Every weight in the newest checkpoint, and every logged value that is not a time."""
    params = jax.tree.map(lambda leaf: leaf.tobytes(), open_run(workdir).params)
    rows = [json.loads(line) for line in (workdir / "metrics.jsonl").read_text().splitlines()]
    return params, [{k: v for k, v in row.items() if "second" not in k} for row in rows]


def get_config():
    return {"task": "toy"}


if "toy" not in tasks.TASKS.names() and __name__ != "<run_path>":
    softmax_lab.register_task("toy", ToySettings, build)
