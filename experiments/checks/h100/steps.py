"""Each task's whole training step compiles in bfloat16, for one card and for eight."""

import sys
import tempfile
from pathlib import Path

import jax

from experiments.checks.h100 import cards
from experiments.checks.h100.program import Program
from experiments.checks.made_up_data import offline_config
from softmax_lab.tasks.config import read_settings
from softmax_lab.training.plan import lower_step

CONFIGS = ("lm_quickstart", "lm_transformer", "translation", "next_item", "first", "copy")


def compiled(step: jax.stages.Lowered) -> Program:
    """The program, with its products left to cuBLAS if need be.

    On a card, XLA's autotuner drops a Triton kernel that it cannot tile, and has cuBLAS among its
    candidates. Without a card it takes one default kernel, and fails if that cannot be tiled.
    """
    try:
        return Program(step.compile())
    except jax.errors.JaxRuntimeError as error:
        if "Couldn't find output tile sizes" not in str(error):
            raise
        return Program(step.compile(cards.CUBLAS))


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        for name in CONFIGS:
            settings = read_settings(offline_config(name, {"dtype": "bfloat16"}, Path(scratch)))
            for count in (1, 8):
                step = compiled(lower_step(settings, cards.cards()[:count]))
                print(f"{name} on {count}: {step.temporary_mb:,.0f} MB, {step.waits} syncs")
                # A task that takes many steps in one call loops until the host's last step.
                if step.waits > (name in ("first", "copy")):
                    sys.exit(f"The step of {name} makes the host wait for the device.")
