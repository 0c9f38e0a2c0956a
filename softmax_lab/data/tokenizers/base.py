"""What every tokeniser can do."""

import abc
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Int
from numpy.typing import ArrayLike

from softmax_lab.errors import require


class Tokenizer(abc.ABC):
    """Turns text into ids and back. `len(tokenizer)` is the number of ids.

    Attributes:
        words: The spelling of each id. No two are alike.
        end: The id that ends a document, and that a model reads before a text's first token.
        unknown: The id that stands for text outside the vocabulary, if there is such an id.
        opening: The id, such as that of Llama's `<s>`, with which a public model expects each
            document and each window to open, if it has one.
    """

    words: Sequence[str]
    end: int
    unknown: int | None
    opening: int | None = None

    def __len__(self) -> int:
        return len(self.words)

    @abc.abstractmethod
    def encode(self, text: str) -> Int[np.ndarray, " length"]:
        """The text's ids, as int32. No special token is added."""

    def decode(self, ids: ArrayLike) -> str:
        """The text of a sequence of ids, special tokens included."""
        return self.continuation("", ids)

    @abc.abstractmethod
    def continuation(self, prompt: str, ids: ArrayLike) -> str:
        """The text that these ids add to a prompt, with the space that joins the two, if any."""

    @abc.abstractmethod
    def assets(self, counts: np.ndarray) -> dict[str, Any]:
        """The JSON documents, by name, that keep it and the ids' counts in a run folder."""

    def _checked(self, ids: ArrayLike) -> list[int]:
        """The ids as a list. An id that has no spelling is refused, not skipped."""
        array = np.asarray(ids)
        require(
            array.ndim == 1 and (array.dtype.kind in "iu" or not array.size),
            f"decode takes one sequence of whole numbers, not {array.dtype}{list(array.shape)}.",
        )
        outside = array[(array < 0) | (array >= len(self))]
        require(not outside.size, f"Ids run from 0 to {len(self) - 1:,}, but one is {outside[:1]}.")
        return array.tolist()
