"""Flax bodies, which turn embedded tokens into the hidden states that a head scores."""

from softmax_lab.models import causal_transformer, feed_forward, lstm
from softmax_lab.models.body import Body
from softmax_lab.variants import Registry

CONTEXT = ("attention", "dtype", "remat", "settings", "parent", "name")
"""The parameters of a model's constructor that are no options. The config supplies the first four.
The last two are Flax's, so that a module's class can be its constructor."""

BODIES: Registry[Body] = Registry(
    "model",
    {
        "lstm": lstm.lstm,
        "feed_forward": feed_forward.feed_forward,
        "transformer": causal_transformer.transformer,
    },
    context=CONTEXT,
)
