"""Formal languages, and hand-built networks that recognise them. See docs/formal.md."""

from collections.abc import Callable
from typing import Any

from softmax_lab.formal.constructions import CONSTRUCTIONS, Construction
from softmax_lab.formal.languages import LANGUAGES
from softmax_lab.variants import Variant

__all__ = ["Construction", "construct", "register_language"]


def construct(construction: Variant[Construction]) -> Construction:
    """The network that a call string names: `parity`, `first`, `first_flawed` or `parity_ffnn`.

    >>> construct("parity(c=1.0)").logits(["101", "", "1"]).round(3).tolist()
    [-0.095, 0.0, 0.381]
    """
    return CONSTRUCTIONS.bind(construction)()


def register_language(name: str, fn: Callable[..., Any]) -> None:
    """Adds a language: a JAX function from one string's bits, `[length]`, to true or false."""
    LANGUAGES.register(name, fn)
