"""tokamax's loss at the size of `exact_loss`. It is skipped unless tokamax is installed."""

import importlib.util
from importlib.metadata import version

import jax

from experiments import recording
from experiments.checks.h100.exact_loss import PRODUCT, on_one_card
from experiments.speed import peers_jax

BLOCKS = [(1024, 2048), (8192, 2048)]
"""Tokens and words in a block: its default, and one with all the tokens."""


def main() -> None:
    if importlib.util.find_spec("tokamax") is None:
        print("tokamax is not installed, so its table stays as it is.")
        return
    rows = []
    for label, loss in peers_jax.tokamax_losses(BLOCKS).items():
        program = on_one_card(loss, layout="dv")
        products = program.operations / PRODUCT
        rows.append([label, f"{program.temporary_mb:,.0f}", f"{products:.1f}", program.waits])
    versions = f"tokamax {version('tokamax')}, jax {jax.__version__}"
    recording.publish_table("h100_tokamax", [versions, "Temporary MB", "Products", "Syncs"], rows)
