"""A small LSTM with the adaptive softmax, on the State of the Union addresses that ship here.

    softmax-lab train --config=lm_quickstart --workdir=runs/quickstart

Under two minutes on 2 cores. Expect a test perplexity near 120, where word counts alone give 650.
"""

from ml_collections import ConfigDict

import softmax_lab


def get_config() -> ConfigDict:
    config = softmax_lab.default_config("language_model")
    config.model = "lstm(width=192, layers=1)"
    config.head = "adaptive"
    config.steps = 1500
    config.batch_size = 32
    config.context = 32
    config.optimizer = "lazy_adam"
    config.learning_rate = 0.008
    config.schedule = "cosine"
    config.clip_norm = 1.0
    return config
