"""A trained translator: exact perplexity, translations and BLEU."""

import dataclasses
import importlib.util
import itertools
import re
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import jax
import numpy as np

from softmax_lab.data.parallel import Pair, Sentence, to_sentence
from softmax_lab.data.tokenizers import END
from softmax_lab.data.vocabulary import Vocabulary
from softmax_lab.errors import require
from softmax_lab.ids import checked_rows
from softmax_lab.models.attention_maps import Maps, attention_maps
from softmax_lab.models.encoder_decoder import Packing
from softmax_lab.tasks import stored_head
from softmax_lab.tasks.task import Params, SavedRun, for_host
from softmax_lab.tasks.translation import packing
from softmax_lab.tasks.translation.network import TranslationNetwork, assemble, make_body
from softmax_lab.tasks.translation.settings import TranslationSettings

EVALUATION_ROWS = 16
DECODED_TOKENS = 2048
"""Source tokens, times the beam's size, that are translated at once."""


class Vocabularies(NamedTuple):
    """The words of each side."""

    source: Vocabulary
    target: Vocabulary

    def encode(self, pairs: Sequence[Pair]) -> list[packing.IdPair]:
        """Each side's ids, ending in its `<eos>`."""
        return [(self.source.encode([*s, END]), self.target.encode([*t, END])) for s, t in pairs]


def read_run(saved: SavedRun) -> tuple[Vocabularies, TranslationNetwork]:
    """A run's words, and its network with the very tables that it was trained with."""
    require(
        isinstance(saved.settings, TranslationSettings),
        f"This needs a translation's run, but that run's task is {saved.settings.task}.",
    )
    words = Vocabularies(
        *(Vocabulary.from_json(saved.assets[f"{side}_vocabulary"]) for side in Pair._fields)
    )
    body = make_body(cast(TranslationSettings, saved.settings))
    return words, assemble(body, len(words.source), stored_head.read(saved))


class Translator:
    """A network with its parameters and its vocabularies. It needs no corpus."""

    def __init__(
        self,
        settings: TranslationSettings,
        words: Vocabularies,
        network: TranslationNetwork,
        params: Params,
    ) -> None:
        head, head_params = network.head.for_inference(params["head"])
        self._settings, self._words = settings, words
        self._model = dataclasses.replace(network, head=head), params | {"head": head_params}

    @classmethod
    def from_run(cls, saved: SavedRun) -> "Translator":
        """The translator at a run's newest checkpoint."""
        words, network = read_run(saved)
        settings = cast(TranslationSettings, saved.settings)
        network, params = jax.device_put((network, saved.params))
        return cls(settings, words, network, params)

    def translate(self, lines: Sequence[str]) -> list[str]:
        """Each line's translation, as tokens with spaces between them. A blank line stays blank."""
        require(not isinstance(lines, str), "translate takes a list of sentences, not one string.")
        tokenizer = self._settings.data.tokenizer
        sentences = [to_sentence(s, tokenizer, f"Line {n}") for n, s in enumerate(lines, start=1)]
        return [" ".join(words) for words in self.search(sentences)]

    def generate(self, prompt: str) -> str:
        """The translation of each line of a text."""
        require(prompt.strip(), "Give the text to translate as --prompt=TEXT.")
        return "\n".join(self.translate(re.split("\r\n|\r|\n", prompt)))

    def encode(self, text: str) -> np.ndarray:
        """The ids of a source sentence, with its `<eos>`."""
        sentence = to_sentence(text, self._settings.data.tokenizer, "The text")
        return np.asarray(self._words.source.encode([*sentence, END]), np.int32)

    def attention(self, tokens: Any) -> Maps:
        """The encoder's attention weights, for source ids that are padded with −1."""
        network, params = self._model
        ids = checked_rows(tokens, len(self._words.source))
        real, (source, _) = ids >= 0, network.source.embed(dict(params["source"]), ids)
        layout = Packing(segments=real.astype(np.int32), positions=real.cumsum(1) - 1)
        return attention_maps(
            network.body, params["body"], source, layout, method="encode", is_query=real
        )

    def search(self, sentences: Sequence[Sentence]) -> list[Sentence]:
        """`translate` on tokens. Sentences go in batches of like length, to compile few shapes."""
        beam, target = self._settings.beam_size, self._words.target
        ids = {i: self._words.source.encode([*s, END]) for i, s in enumerate(sentences) if s}
        found: list[Sentence] = [[] for _ in sentences]
        order = sorted(ids, key=lambda i: len(ids[i]))
        for length, like in itertools.groupby(order, lambda i: max(16, _power_of_two(len(ids[i])))):
            group = list(like)
            size = min(max(1, DECODED_TOKENS // (beam * length)), _power_of_two(len(group)))
            for start in range(0, len(group), size):
                chosen = group[start : start + size]
                batch = packing.lay_out([[ids[i]] for i in np.resize(chosen, size)], length)
                rows = np.asarray(_translate(*self._model, *batch, beam, target.end))
                for i, row in zip(chosen, rows, strict=False):
                    found[i] = [target.words[word] for word in row if word != target.end]
        return found

    def perplexity(self, pairs: Sequence[Pair]) -> tuple[float, int]:
        """The perplexity of the targets with their `<eos>`, and how many tokens that predicts."""
        parts = self._settings.microbatches
        size = (
            min(EVALUATION_ROWS, self._settings.batch_size // parts)
            if parts > 1
            else EVALUATION_ROWS
        )
        rows = packing.pack(self._words.encode(pairs), multiple=size)
        nats, tokens = 0.0, int(rows.target_tokens())
        for own in np.arange(len(rows.target)).reshape(-1, size):
            batch = jax.tree.map(lambda leaf, own=own: leaf[own], rows)
            nats -= np.asarray(_log_probs(*self._model, batch), np.float64).sum()
        with np.errstate(over="ignore"):
            return float(np.exp(nats / tokens)), tokens

    def diagnose(self, sentence: Sentence) -> tuple[dict[str, float], dict[str, np.ndarray]]:
        """The scalars and images of the encoder's attention on one sentence."""
        ids = self._words.source.encode([*sentence, END])
        scalars, images = jax.device_get(
            _diagnose(*self._model, *packing.lay_out([[ids]], len(ids)))
        )
        return {tag: float(value) for tag, value in scalars.items()}, images


def require_sacrebleu() -> None:
    """Refuses to start a run that could not be scored."""
    require(
        importlib.util.find_spec("sacrebleu"),
        "Translation is scored with sacrebleu. Install it: pip install sacrebleu",
    )


def bleu(hypotheses: Sequence[Sentence], references: Sequence[Sentence]) -> float:
    """sacrebleu's corpus BLEU on these very tokens, from 0 to 100."""
    from sacrebleu.metrics import BLEU

    ours, theirs = ([" ".join(words) for words in side] for side in (hypotheses, references))
    return BLEU(tokenize="none", force=True).corpus_score(ours, [theirs]).score


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def _compiled(method: Any, *static: int) -> Any:
    return jax.jit(lambda *arguments: for_host(method(*arguments)), static_argnums=static)


_log_probs = _compiled(TranslationNetwork.log_probs)
_translate = _compiled(TranslationNetwork.translate, 4, 5)
_diagnose = _compiled(TranslationNetwork.diagnose)
