"""Attention with a choice of scaling and normaliser, as pure functions. See docs/attention.md."""

from collections.abc import Callable
from typing import Any

from softmax_lab.attention.attention_fn import make
from softmax_lab.attention.diagnostics import diagnose
from softmax_lab.attention.dot_product import attend, weights
from softmax_lab.attention.normalizers import (
    NORMALIZERS,
    adaptive_temperature,
    entmax,
    entropy,
    needs_causality,
    sigmoid,
    sink,
    soft_cap,
    softmax,
    softpick,
    sparsemax,
    stick_breaking,
)
from softmax_lab.attention.positions import KeyInfo, PositionScheme, register_positions
from softmax_lab.attention.scalings import (
    SCALINGS,
    PerHead,
    adaptive_scalable,
    clipped_log_n,
    cosine,
    entropy_invariant,
    fixed,
    log_n,
    mup,
    none,
    power_n,
    sqrt_d,
    ssmax,
    yarn,
)

__all__ = [
    "KeyInfo",
    "PerHead",
    "PositionScheme",
    "adaptive_scalable",
    "adaptive_temperature",
    "attend",
    "clipped_log_n",
    "cosine",
    "diagnose",
    "entmax",
    "entropy",
    "entropy_invariant",
    "fixed",
    "log_n",
    "make",
    "mup",
    "needs_causality",
    "none",
    "normalizer_names",
    "power_n",
    "register_normalizer",
    "register_positions",
    "register_scaling",
    "scaling_names",
    "sigmoid",
    "sink",
    "soft_cap",
    "softmax",
    "softpick",
    "sparsemax",
    "sqrt_d",
    "ssmax",
    "stick_breaking",
    "weights",
    "yarn",
]


def scaling_names() -> list[str]:
    """Every registered scaling."""
    return SCALINGS.names()


def normalizer_names() -> list[str]:
    """Every registered normaliser."""
    return NORMALIZERS.names()


def register_scaling(name: str, fn: Callable[..., Any]) -> None:
    """Adds `fn(query, visible, *, options) -> query` as a scaling.

    A function that also takes `key` returns `(query, key)`.
    """
    SCALINGS.register(name, fn)


def register_normalizer(name: str, fn: Callable[..., Any]) -> None:
    """Adds `fn(scores, *, where, options) -> weights` as a normaliser.

    `where` is True for the keys that a query sees. The others get no weight, and `fn` is not told
    their scores: it finds a very low number in their place.
    """
    NORMALIZERS.register(name, fn)
