"""FIRST at two training lengths, with and without the ln n scaling, with eight seeds each.

    softmax-lab sweep --config=sweep_first --workdir=runs/first
    softmax-lab report runs/first

A few minutes on 2 cores. Only `log_n` carries over to length 1000: see docs/sweeps.md.
"""

from typing import Any

from ml_collections import ConfigDict

import softmax_lab


def get_config() -> ConfigDict:
    config = softmax_lab.default_config("formal_language")
    config.language = "first"
    config.model = "transformer(width=16, layers=2, heads=1, positions=first)"
    config.test_length = 1000
    config.test_strings = 50
    config.replicas = 8
    config.steps = 40_000
    config.eval_every = 10_000
    return config


def get_sweep() -> dict[str, Any]:
    return {"attention.scaling": ["sqrt_d", "log_n"], "train_length": [10, 30]}
