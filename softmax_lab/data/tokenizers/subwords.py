"""Any tokeniser that a `tokenizer.json` describes, run by the `tokenizers` library."""

import functools
import hashlib
import itertools
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Int
from numpy.typing import ArrayLike

from softmax_lab.data.tokenizers.base import Tokenizer
from softmax_lab.errors import InputError, local_path, require

END_OF_TEXT = "<|endoftext|>"
MAX_FILE_BYTES = 1 << 28
"""The largest public tokenisers take some 35 MB."""

# How the common families spell the end of a text. An earlier spelling wins over a later one.
_USUAL_ENDS = (
    END_OF_TEXT,
    "<|end_of_text|>",
    "<｜end▁of▁sentence｜>",
    "</s>",
    "<eos>",
    "[EOS]",
    "<EOS>",
    "<|eos|>",
    "<|im_end|>",
    "[SEP]",
)


class SubwordTokenizer(Tokenizer):
    """The tokeniser of a `tokenizer.json`, with the ids that the file gives.

    The file's padding, truncation, BPE dropout and added `<s>` or `[CLS]` are not applied. Text
    that spells out a special token becomes that token, as in transformers.

    Args:
        document: The parsed file.
        end: The end-of-text token, as an id or a spelling. By default it is the first of the usual
            spellings that the vocabulary holds or, failing that, a new token after the last.
        otherwise: The end-of-text token's id, if neither `end` nor a usual spelling gives one.
        opening: See `Tokenizer`.
        size: The number of ids, for a model whose tables have more rows than the file has tokens.
            No text encodes to the extra ids, and they decode to nothing. An added token beyond
            them, such as a `<pad>`, is refused only in a text that holds it.
        source: What to call the file in an error message.
    """

    def __init__(
        self,
        document: Mapping[str, Any],
        *,
        end: int | str | None = None,
        otherwise: int | None = None,
        opening: int | None = None,
        size: int | None = None,
        source: object = "tokenizer.json",
    ) -> None:
        self.document, self.opening, self._source = document, opening, source
        self._engine = _compile(document, source)
        ids = self._engine.get_vocab()
        require(ids, f"{source} has an empty vocabulary.")
        if end is None and size is None and not any(word in ids for word in _USUAL_ENDS):
            new = added_token(END_OF_TEXT, max(ids.values()) + 1)
            self.document = {**document, "added_tokens": [*document.get("added_tokens", ()), new]}
            self._engine = _compile(self.document, source)
            ids = self._engine.get_vocab()
        needed = max(ids.values()) + 1
        added = {token["content"] for token in document.get("added_tokens", ())}
        last = max((index for word, index in ids.items() if word not in added), default=0)
        require(
            size is None or size > last,
            f"{source} has ids up to {last:,}, but the model has only {size} rows.",
        )
        spellings = {index: word for word, index in sorted(ids.items())}
        self.words = [spellings.get(i, f"<no token {i}>") for i in range(size or needed)]
        end = next(filter(ids.__contains__, _USUAL_ENDS), otherwise) if end is None else end
        self.end = _end_id(ids, end, len(self.words), source)
        model, self._has_rowless = document["model"], needed > len(self.words)
        self.unknown = ids.get(model.get("unk_token"), model.get("unk_id"))

    @classmethod
    def from_file(cls, path: str | os.PathLike[str]) -> "SubwordTokenizer":
        """Reads a `tokenizer.json`, or the one in a folder.

        A `tokenizer_config.json` beside the file names the end-of-text token.
        """
        file = local_path(path, "file")
        file = file / "tokenizer.json" if file.is_dir() else file
        document, config = _read_json(file), file.with_name("tokenizer_config.json")
        end = None
        if file.name == "tokenizer.json" and config.is_file():
            named = _read_json(config).get("eos_token")
            end = named.get("content") if isinstance(named, dict) else named
        return cls(document, end=end, source=file)

    @functools.cached_property
    def digest(self) -> str:
        """A SHA-256 of all that decides a text's ids, however the file was laid out."""
        facts = json.dumps([self.document, self.end, self.opening, len(self)], sort_keys=True)
        return hashlib.sha256(facts.encode()).hexdigest()

    def encode(self, text: str) -> Int[np.ndarray, " length"]:
        return np.array(self.encode_batch([text])[0], np.int32)

    def encode_batch(self, texts: Sequence[str]) -> list[list[int]]:
        """The ids of each text. The library spreads the texts over the cores."""
        try:
            for text in texts:
                text.encode()  # The library's own message for a lone surrogate names no cause.
            encodings = self._engine.encode_batch(texts, add_special_tokens=False)
        except Exception as error:  # Before 1.0, the library raises plain `Exception`.
            raise InputError(f"{self._source} cannot encode the text: {error}") from None
        batch = [encoding.ids for encoding in encodings]
        if self._has_rowless and (largest := max(itertools.chain(*batch), default=0)) >= len(self):
            token = self._decode([largest])
            raise InputError(f"The text holds {token}, for which the model has no row. Remove it.")
        return batch

    def continuation(self, prompt: str, ids: ArrayLike) -> str:
        # Some decoders drop the space before a text's first word, so the prompt is decoded too.
        before, added = self.encode(prompt).tolist(), self._checked(ids)
        start, whole = self._decode(before), self._decode(before + added)
        return whole[len(start) :] if whole.startswith(start) else self._decode(added)

    def assets(self, counts: np.ndarray) -> dict[str, Any]:
        vocabulary = {"words": list(self.words), "counts": counts.tolist(), "end": self.end}
        vocabulary |= {} if self.opening is None else {"opening": self.opening}
        return {"vocabulary": vocabulary, "tokenizer": self.document}

    def _decode(self, ids: list[int]) -> str:
        return self._engine.decode(ids, skip_special_tokens=False)


def added_token(word: str, index: int) -> dict[str, Any]:
    """The entry of a file's `added_tokens` for a special token."""
    options = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    return {"id": index, "content": word, "special": True, **options}


def _compile(document: Mapping[str, Any], source: object) -> Any:
    """The library's object that encodes and decodes."""
    import tokenizers

    require(
        isinstance(document.get("model"), Mapping),
        f"{source} is not a tokenizer.json: it has no model. transformers writes one with "
        "`tokenizer.save_pretrained(folder)`.",
    )
    plain = {**document, "padding": None, "truncation": None}
    if document["model"].get("dropout"):
        plain["model"] = {**document["model"], "dropout": None}
    try:
        engine: Any = tokenizers.Tokenizer.from_str(json.dumps(plain))
        return engine.compile() if hasattr(engine, "compile") else engine  # A step since 1.0.
    except Exception as error:
        raise InputError(
            f"tokenizers {tokenizers.__version__} cannot read {source}: {error}"
        ) from None


def _end_id(ids: Mapping[str, int], end: int | str | None, size: int, source: object) -> int:
    if end is None:
        raise InputError(
            f"{source} has no end-of-text token, such as {END_OF_TEXT} or </s>. Add one, or put a "
            'tokenizer_config.json beside it that names one: {"eos_token": "..."}.'
        )
    index = ids.get(end, -1) if isinstance(end, str) else end
    require(0 <= index < size, f"{source} lacks the end-of-text token {end!r}.")
    return index


def _read_json(path: Path) -> dict[str, Any]:
    try:
        require(path.stat().st_size <= MAX_FILE_BYTES, f"{path} is too large to be a tokeniser.")
        document = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"Cannot read the tokeniser {path}: {error.strerror}.") from None
    except InputError:
        raise
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"{path} is not JSON ({error}). A tokeniser must be a tokenizer.json, which "
            "transformers writes with `tokenizer.save_pretrained(folder)`."
        ) from None
    require(isinstance(document, dict), f"{path} is not a tokeniser's file: it is no JSON object.")
    return document
