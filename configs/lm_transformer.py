"""A small causal transformer on the State of the Union addresses; any head, any attention scaling.

    softmax-lab train --config=lm_transformer --workdir=runs/transformer
    softmax-lab train --config=lm_transformer --workdir=runs/ssmax --config.attention.scaling=ssmax

Under four minutes on one core. Expect a test perplexity near 130, where word counts alone give 650.
docs/results.md compares the scalings on a shorter run of it.
"""

from ml_collections import ConfigDict

import softmax_lab


def get_config() -> ConfigDict:
    config = softmax_lab.default_config("language_model")
    config.model = "transformer(width=128, layers=2, heads=4, positions=rotary)"
    config.head = "adaptive"
    config.steps = 2000
    config.batch_size = 16
    config.context = 64
    config.optimizer = "adam"
    config.learning_rate = 0.003
    config.schedule = "cosine"
    config.clip_norm = 1.0
    return config
