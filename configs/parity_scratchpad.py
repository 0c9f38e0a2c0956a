"""PARITY with a scratchpad of running parities, trained on up to 20 bits and tested on 200.

    softmax-lab train --config=parity_scratchpad --workdir=runs/scratchpad

An easier task than the config named parity. Expect whole scratchpads right: see docs/formal.md.
"""

from ml_collections import ConfigDict

import softmax_lab


def get_config() -> ConfigDict:
    config = softmax_lab.default_config("scratchpad")
    config.train_length = 20
    config.test_length = 200
    return config
