"""One replica of a run on a formal language or on the scratchpad, as `load_model` gives it."""

from collections.abc import Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from softmax_lab.errors import require
from softmax_lab.formal import classifiers, scratchpad
from softmax_lab.ids import checked_rows
from softmax_lab.models.attention_maps import Maps, attention_maps
from softmax_lab.tasks.formal.classification import strings_and_model
from softmax_lab.tasks.formal.length_generalization import first_replica
from softmax_lab.tasks.formal.scratchpad import ScratchpadSettings, writer_of
from softmax_lab.tasks.formal.settings import FormalSettings
from softmax_lab.tasks.task import SavedRun


class LanguageClassifier:
    """A trained recogniser of a formal language.

    Its methods take symbol ids, `[batch, length]`, padded on the right with −1.

    Attributes:
        alphabet: The symbols, by id.
        module, params: The Flax module, and its weights.
    """

    def __init__(self, saved: SavedRun) -> None:
        strings, self.module = strings_and_model(cast(FormalSettings, saved.settings))
        self.alphabet, self.params = list(strings.alphabet), first_replica(saved.params)

    def encode(self, symbols: Sequence[str]) -> Int[np.ndarray, " length"]:
        """The ids of a string such as `"0110"`, or of a list of symbols."""
        strangers = sorted(set(symbols) - set(self.alphabet))
        require(not strangers, f"The alphabet {self.alphabet} lacks {strangers}.")
        return np.array([self.alphabet.index(symbol) for symbol in symbols], np.int32)

    def logits(self, tokens: Any) -> Float[np.ndarray, " batch"]:
        """Each string's logit. The model accepts a string whose logit is above 0."""
        strings = [row[:length] for row, length in zip(*self._with_lengths(tokens), strict=True)]
        pad = len(set(map(len, strings))) > 1
        return classifiers.logits(self.module, self.params, strings, pad=pad)

    def attention(self, tokens: Any) -> Maps:
        """Every layer's attention weights. Position 0 is CLS, and the symbols follow it."""
        symbols, lengths = self._with_lengths(tokens)
        is_query = np.arange(1 + symbols.shape[1]) <= lengths[:, None]
        return attention_maps(self.module, self.params, symbols, lengths, is_query=is_query)

    def _with_lengths(self, tokens: Any) -> tuple[np.ndarray, np.ndarray]:
        ids = np.asarray(checked_rows(tokens, len(self.alphabet)))
        real = ids >= 0
        require(np.all(real[:, :-1] >= real[:, 1:]), "Pad the strings on the right only.")
        return np.maximum(ids, 0), real.sum(1, np.int32)


class ScratchpadWriter:
    """A model that was trained to write the running parity of bits, `[batch, length]`.

    Attributes:
        module, params: The Flax module, and its weights.
    """

    def __init__(self, saved: SavedRun) -> None:
        self._settings = cast(ScratchpadSettings, saved.settings)
        self.module, self.params = writer_of(self._settings), first_replica(saved.params)

    def write(self, tokens: Any) -> Int[jax.Array, "batch length"]:
        """The running parities that greedy decoding writes."""
        return scratchpad.decode(self.module, self.params, *self._with_position_ids(tokens))

    def attention(self, tokens: Any) -> Maps:
        """Every layer's attention weights, over the bits, the separator and the true parities."""
        bits, ids = self._with_position_ids(tokens)
        example = scratchpad.worked_example(bits)
        return attention_maps(self.module, self.params, example, ids, is_query=example >= 0)

    def _with_position_ids(self, tokens: Any) -> tuple[jax.Array, jax.Array]:
        bits = jnp.asarray(checked_rows(tokens, 2))
        (batch, length), kind = bits.shape, self._settings.position_ids
        require(bits.min() >= 0, "A scratchpad's strings must be of one length, without padding.")
        count = self.module.max_positions
        require(
            scratchpad.ids_needed(kind, length) <= count,
            f"Strings of {length} bits need more than the model's {count} position ids.",
        )
        lengths = jnp.full(batch, length)
        return bits, scratchpad.draw_ids(jax.random.key(0), kind, lengths, length, count)
