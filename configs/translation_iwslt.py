"""English to Vietnamese, short to long, with and without ln n (Chiang and Cholak, 2022). Not run.

    softmax-lab sweep --config=translation_iwslt --workdir=runs/iwslt

The data and the two length conditions are the paper's. Its translation code is not public, so the
model and the schedule are ours, and untuned. It needs an accelerator.
"""

from typing import Any

from ml_collections import ConfigDict

import softmax_lab

MEDIAN_LENGTH = 20


def get_config() -> ConfigDict:
    config = softmax_lab.default_config("translation")
    config.data.source = "iwslt15-en-vi"
    config.data.target_language = "vi"
    config.data.tokenizer = "whitespace"
    config.model = "transformer(width=512, layers=6, heads=8, dropout=0.3)"
    config.steps = 50_000
    config.batch_size = 40
    config.optimizer = "adam(b2=0.98)"
    config.learning_rate = 5e-4
    config.schedule = "cosine(warmup=0.1)"
    config.clip_norm = 1.0
    config.eval_every = 2000
    config.checkpoint_every = 2000
    return config


def get_sweep() -> list[dict[str, Any]]:
    scalings = {"attention.scaling": ["sqrt_d", "log_n"]}
    short = {"data.max_train_length": MEDIAN_LENGTH, "data.min_test_length": MEDIAN_LENGTH + 1}
    return [scalings, scalings | short]
