"""Four heads with three seeds each, under a small LSTM on the corpus that ships here.

    softmax-lab sweep --config=sweep_heads --workdir=runs/heads
    softmax-lab report runs/heads

A few minutes on 2 cores. The runs are too short to rank the heads for good: see docs/sweeps.md.
"""

from typing import Any

from ml_collections import ConfigDict

import softmax_lab


def get_config() -> ConfigDict:
    config = softmax_lab.default_config("language_model")
    config.model = "lstm(width=64, layers=1, dropout=0.0)"
    config.data.min_count = 3
    config.steps = 300
    config.batch_size = 32
    config.context = 16
    config.optimizer = "lazy_adam"
    config.learning_rate = 0.02
    config.schedule = "cosine"
    config.clip_norm = 1.0
    config.log_every = 20
    config.eval_every = 100
    return config


def get_sweep() -> dict[str, Any]:
    return {"head": ["full", "adaptive", "tree", "sampled"], "seed": range(3)}
