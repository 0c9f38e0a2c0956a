"""Every head by name, and `make`, which builds one."""

import dataclasses
import inspect
from collections.abc import Callable, Collection
from typing import Any

import jax
import numpy as np

from softmax_lab import variants
from softmax_lab.errors import require
from softmax_lab.heads import (
    adaptive,
    char_lstm,
    class_based,
    cnn,
    differentiated,
    full,
    sampled,
    self_normalized,
    tree,
)
from softmax_lab.heads.base import Head
from softmax_lab.heads.vocabulary.counts import check_counts, check_words

HEADS: variants.Registry[Head] = variants.Registry(
    "head",
    {
        "full": full.full,
        "adaptive": adaptive.adaptive,
        "class_based": class_based.class_based,
        "tree": tree.tree,
        "differentiated": differentiated.differentiated,
        "cnn": cnn.cnn,
        "char_lstm": char_lstm.char_lstm,
        "sampled": sampled.sampled,
        "target_sampling": sampled.target_sampling,
        "nce": sampled.nce,
        "negative_sampling": sampled.negative_sampling,
        "blackout": sampled.blackout,
        "self_normalized": self_normalized.self_normalized,
        "infrequent_normalization": self_normalized.infrequent_normalization,
    },
    context=("counts", "dim", "words", "vectors", "make_head"),
)
MAX_DIM = 2**24
_LONGEST_LITERAL = 64
_SETTINGS = (bool, int, float, int | None, float | None, tuple[int, ...] | None)
_SWITCHED_OFF = (("soft_cap", None), ("z_loss", 0.0), ("max_memory", None))
"""Left out of `head.spec`, which is part of a stored head's layout: see `serialization`."""


def names() -> list[str]:
    """Every registered head."""
    return HEADS.names()


def register(name: str, constructor: Callable[..., Head]) -> None:
    """Adds a head: `constructor(counts, dim, *, your_options)` returns a `Head`.

    It is also given `words` and `vectors` if it has parameters of those names, and the function
    `make` if it has one named `make_head`, to build a head within its own.
    """
    HEADS.register(name, constructor)


def make(
    spec: str | Callable[..., Head],
    *,
    counts: Any,
    dim: Any,
    words: Collection[str] | np.ndarray | None = None,
    vectors: Any = None,
    **options: Any,
) -> Head:
    """Builds a head.

    Args:
        spec: A call string such as `"sampled(num_samples=512)"`, or a constructor.
        counts: The frequency of each id, in any order. Zeros are allowed.
        dim: The width of a hidden state.
        words: The spelling of each id, which the character heads need.
        vectors: `[V, any]` word vectors, which clustered classes and trees need.
        **options: Further arguments of the variant, arrays too.

    >>> make("tree", counts=[5, 2, 1], dim=8)
    <head tree(kind=huffman) over 3 words, dim 8>
    """
    counts, dim = check_counts(counts), variants.convert(dim, int, "dim")
    require(1 <= dim <= MAX_DIM, f"dim must be from 1 to {MAX_DIM:,}, not {dim}.")
    options = _tidied(spec, options)
    constructor = HEADS.bind(spec, **options)
    accepted = inspect.signature(constructor).parameters
    require(vectors is None or "vectors" in accepted, f"The head {spec} has no use for vectors.")
    extras = {"words": check_words(words, len(counts)), "vectors": vectors, "make_head": make}
    head = constructor(counts=counts, dim=dim, **{k: v for k, v in extras.items() if k in accepted})
    require(isinstance(head, Head), f"A head's constructor must return a heads.Head: {spec}")
    filled = _filled_in(HEADS.fill(spec, **options), head, is_built_in(constructor.func))
    return dataclasses.replace(head, spec=filled)


def is_built_in(definition: Any) -> bool:
    """Whether a head's class or constructor is one of this package's."""
    return str(getattr(definition, "__module__", "")).startswith("softmax_lab.")


def _tidied(spec: str | Callable[..., Head], options: dict[str, Any]) -> dict[str, Any]:
    """Makes arrays of long lists, which are data, and literals of arrays that are settings."""
    options = {
        key: np.asarray(value)
        if isinstance(value, list | tuple) and len(value) > _LONGEST_LITERAL
        else value
        for key, value in options.items()
    }
    for key, parameter in inspect.signature(HEADS.bind(spec, **options)).parameters.items():
        value = options.get(key)
        is_array = isinstance(value, np.ndarray | np.generic | jax.Array)
        if (
            is_array
            and parameter.annotation in _SETTINGS
            and not isinstance(value, jax.core.Tracer)
        ):
            options[key] = np.asarray(value).tolist()
    return options


def _filled_in(spec: str, head: Head, built_in: bool) -> str:
    """Puts in the defaults that the head worked out for itself, and a nested head's own."""
    call = variants.parse(spec)
    arguments = dict(call.arguments)
    for key, value in call.arguments.items():
        chosen = getattr(head, key, None)
        if built_in and (key, value) in _SWITCHED_OFF:
            del arguments[key]
        elif isinstance(chosen, Head):
            arguments[key] = chosen.spec
        elif value is None and isinstance(chosen, int | float | tuple):
            arguments[key] = chosen
        elif isinstance(chosen, str) and chosen.startswith(f"{str(value).partition('(')[0]}("):
            arguments[key] = chosen  # The same call string, filled in.
    return str(variants.Call(call.name, arguments))
