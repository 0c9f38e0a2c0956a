"""PARITY from final labels, which a transformer does not learn (Chiang and Cholak, 2022).

    softmax-lab train --config=parity --workdir=runs/parity

About a minute on 2 cores. Expect an accuracy near 0.5 and 1 bit a string: see docs/formal.md.
"""

from ml_collections import ConfigDict

import softmax_lab


def get_config() -> ConfigDict:
    config = softmax_lab.default_config("formal_language")
    config.language = "parity"
    config.model = "transformer(width=16, layers=2, heads=2, positions=parity)"
    config.train_length = 10
    config.test_length = 100
    config.replicas = 20
    return config
