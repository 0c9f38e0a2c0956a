"""FIRST, trained at length 10 and tested at 1000 with 20 seeds (Chiang and Cholak, 2022).

    softmax-lab train --config=first --workdir=runs/first
    softmax-lab train --config=first --workdir=runs/first_log_n --config.attention.scaling=log_n

Under a minute on 2 cores. Only the second carries over to long strings: see docs/formal.md.
"""

from ml_collections import ConfigDict

import softmax_lab


def get_config() -> ConfigDict:
    config = softmax_lab.default_config("formal_language")
    config.language = "first"
    config.model = "transformer(width=16, layers=2, heads=1, positions=first)"
    config.train_length = 10
    config.test_length = 1000
    config.replicas = 20
    config.steps = 20_000
    config.eval_every = config.checkpoint_every = 20_000
    return config
