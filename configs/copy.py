"""Copying a string, trained on up to 32 symbols and tested on 512. Only the whole copy counts.

    softmax-lab train --config=copy --workdir=runs/copy

Each training string uses a random subset of the alphabet, and test strings use all of it. The five
seeds take about three minutes each on one core. See docs/length.md.
"""

from ml_collections import ConfigDict

import softmax_lab


def get_config() -> ConfigDict:
    config = softmax_lab.default_config("sequences")
    config.generator = "copy(subsets=True)"
    config.model = "transformer(heads=8, head_dim=16, ffn_width=16, positions=hard_alibi(local=6))"
    config.train_length = 32
    config.test_length = 512
    config.test_strings = 100
    config.steps = 6000
    config.batch_size = 16
    config.optimizer = "adam(b2=0.98)"
    config.learning_rate = 0.003
    config.clip_norm = 1.0
    return config
