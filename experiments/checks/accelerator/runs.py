"""Short runs of the bundled configs in bfloat16, on every device that they can use."""

import functools
import json
from pathlib import Path
from typing import Any

import jax

import softmax_lab
from experiments.checks.made_up_data import offline_config
from experiments.sizes import size

COLUMNS = ["Devices", "First loss", "Last loss", "Tokens per second"]
STEPS = 200
_SHORT_STRINGS = {"test_length": 10, "train_length": 10, "test_strings": 16}
_FIRST = _SHORT_STRINGS | {"batch_size": 16, "learning_rate": 0.003}
RUNS: dict[str, dict[str, Any]] = size(
    {
        "lm_transformer": {"remat": True, "microbatches": 2},
        "lm_quickstart": {},
        "first": _FIRST,
        "translation": {},
        "parity_scratchpad": _SHORT_STRINGS,
    },
    toy={"first": _FIRST | {"model.layers": 1, "replicas": 2}},
)


def checks(scratch: Path) -> dict[str, Any]:
    """A check for each run."""
    return {f"Train `{name}`": functools.partial(train, name, scratch) for name in RUNS}


def train(name: str, scratch: Path) -> tuple[bool, list[Any]]:
    """Whether the run finished on the accelerator with a lower loss, and the figures of `COLUMNS`.

    The losses are means over the first and the last quarter of the steps, and so is the speed over
    the last.
    """
    periods = {"steps": STEPS, "log_every": STEPS // 4, "eval_every": STEPS}
    overrides = {"dtype": "bfloat16", **periods, **RUNS[name]}
    config = offline_config(name, overrides, scratch)
    summary = softmax_lab.train(config, scratch / name)
    if summary["status"] == "interrupted":
        raise KeyboardInterrupt
    rows = map(json.loads, (scratch / name / "metrics.jsonl").read_text("utf-8").splitlines())
    first, *_, last = (row for row in rows if "train/loss" in row)
    assert summary["device"] == jax.devices()[0].device_kind, f"It ran on {summary['device']}."
    losses = first["train/loss"], last["train/loss"]
    passed = summary["status"] == "finished" and losses[1] < losses[0]
    speed = f"{last['train/tokens_per_second']:,.0f}"
    return passed, [summary["devices"], *(f"{loss:.3f}" for loss in losses), speed]
