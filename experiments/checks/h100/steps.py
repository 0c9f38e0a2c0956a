"""The whole training step of every bundled config, in both types, on one card and on eight."""

import re
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax

from experiments import recording
from experiments.checks.h100 import cards
from experiments.checks.h100.program import Program
from experiments.checks.made_up_data import offline_config
from softmax_lab.tasks.config import bundled_configs, read_settings
from softmax_lab.training.plan import lower_step

CARD_MB = 80_000
HEADER = [
    *("Config", "Type", "Attention", "Syncs", "Temporary MB"),
    *("Cards used of 8", "Their syncs", "Temporary MB a card", "MB received a card"),
]


def compiled(step: jax.stages.Lowered) -> tuple[Program, str]:
    """The program, and a mark if its products had to be left to cuBLAS.

    On a card, XLA's autotuner drops a Triton kernel that it cannot tile, and has cuBLAS among its
    candidates. Without a card it takes one default kernel, and fails if that cannot be tiled.
    """
    try:
        return Program(step.compile()), ""
    except jax.errors.JaxRuntimeError as error:
        if "Couldn't find output tile sizes" not in str(error):
            raise
        return Program(step.compile(cards.CUBLAS)), " †"


def row(name: str, dtype: str, scratch: Path) -> list[Any]:
    """Compiles one config's step. Of eight cards it takes as many as `train` would."""
    settings = read_settings(offline_config(name, {"dtype": dtype}, scratch))
    one, mark_of_one = compiled(lower_step(settings, cards.cards()[:1]))
    many, mark_of_many = compiled(lower_step(settings, cards.cards()))
    if max(one.temporary_mb, many.temporary_mb) > CARD_MB:
        sys.exit(f"The step of {name} in {dtype} does not fit a card.")
    used = re.search(r"num_partitions=(\d+)", many.text)
    kernel = "cuDNN" if "__cudnn$fmha" in one.text else "XLA"
    return [
        *(f"`{name}`", dtype, kernel if "transformer" in settings.model else ""),
        *(one.waits, f"{one.temporary_mb:,.1f}{mark_of_one}", used[1] if used else 1, many.waits),
        *(f"{many.temporary_mb:,.1f}{mark_of_many}", f"{many.traffic_mb:,.1f}"),
    ]


def main(names: Sequence[str] = ()) -> None:
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        for name in names or bundled_configs():
            for dtype in ("float32", "bfloat16"):
                rows.append(row(name, dtype, Path(scratch)))
                print(*rows[-1], file=sys.stderr, flush=True)
    recording.publish_table("h100_steps", HEADER, rows)
