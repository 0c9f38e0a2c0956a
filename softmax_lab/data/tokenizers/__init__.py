"""Tokenisers: text to ids and back, behind one interface."""

from collections.abc import Mapping
from typing import Any, cast

from softmax_lab.data.tokenizers.base import Tokenizer
from softmax_lab.data.tokenizers.subwords import SubwordTokenizer
from softmax_lab.data.tokenizers.words import (
    END,
    MAX_WORD_LENGTH,
    UNKNOWN,
    Rule,
    WordTokenizer,
    detokenize,
    tokenize,
    tokenize_prompt,
)

__all__ = [
    "END",
    "MAX_WORD_LENGTH",
    "UNKNOWN",
    "Rule",
    "SubwordTokenizer",
    "Tokenizer",
    "WordTokenizer",
    "detokenize",
    "restore",
    "tokenize",
    "tokenize_prompt",
]


def restore(assets: Mapping[str, Any], name: str) -> Tokenizer:
    """The inverse of `Tokenizer.assets`. It reads no other file.

    Args:
        assets: A run's JSON documents, by name.
        name: The run's `data.tokenizer`, which counts only if the run has no `tokenizer.json`.
    """
    vocabulary = assets["vocabulary"]
    if "tokenizer" not in assets:
        return WordTokenizer(cast(Rule, name), vocabulary["words"])
    size = len(vocabulary["words"])
    return SubwordTokenizer(
        assets["tokenizer"], end=vocabulary["end"], size=size, opening=vocabulary.get("opening")
    )
