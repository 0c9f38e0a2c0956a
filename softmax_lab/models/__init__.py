"""Flax bodies, which turn embedded tokens into the hidden vectors that a head scores."""

from softmax_lab.models.body import Body
from softmax_lab.models.causal_transformer import transformer
from softmax_lab.models.feed_forward import feed_forward
from softmax_lab.models.lstm import lstm
from softmax_lab.variants import Registry

BODIES: Registry[Body] = Registry(
    "model",
    {
        "lstm": lstm,
        "feed_forward": feed_forward,
        "transformer": transformer,
    },
    context=("dtype", "attention"),
)
"""A constructor gets the context that it names: `dtype` to compute in, and `attention`, a dict of
the call strings `scaling` and `normalizer`."""
