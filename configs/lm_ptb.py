"""The small LSTM of Zaremba et al. (2014) on the Penn Treebank, with the exact softmax.

    softmax-lab train --config=lm_ptb --workdir=runs/ptb

About 50 minutes on one core. Expect a test perplexity near 116: see docs/results.md.
"""

from ml_collections import ConfigDict

import softmax_lab

STEPS_PER_EPOCH = 2324  # 929,589 tokens, 400 at a time.


def get_config() -> ConfigDict:
    config = softmax_lab.default_config("language_model")
    config.data.source = "ptb"
    config.data.tokenizer = "whitespace"
    config.model = "lstm(width=200, layers=2, dropout=0.0, init_scale=0.1)"
    config.head = "full"
    config.batch_size = 20
    config.context = 20
    config.steps = 13 * STEPS_PER_EPOCH
    # The paper sums the loss over the 20 positions, with rate 1 and norm 5. Ours is their mean.
    config.optimizer = "sgd"
    config.learning_rate = 20.0
    config.clip_norm = 0.25
    config.schedule = "step_decay(factor=0.5, periods=13, hold=4)"
    config.log_every = 200
    config.eval_every = STEPS_PER_EPOCH
    config.checkpoint_every = STEPS_PER_EPOCH
    return config
