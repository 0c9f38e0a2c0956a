"""Fine-tuning data: rows with `messages`, or with a `prompt` and a `completion`.

Only the answers are trained on and scored. For a message, that is what the chat template adds after
the generation prompt. For a completion, it is its tokens and the end token.
"""

import dataclasses
import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from softmax_lab.data import chat, holdout, packing, tables
from softmax_lab.data.chat import Messages
from softmax_lab.data.documents import HELD_OUT_PARTS, Reader
from softmax_lab.data.settings import DEFAULT_FIELD
from softmax_lab.data.splits import TRAIN
from softmax_lab.data.tokenizers import Tokenizer
from softmax_lab.errors import InputError, require

Row = tuple[str, list[Any]]
"""Where a row is, and its cells. The last is its `tools`, if it has any."""


class EncodedExample(NamedTuple):
    """Token ids, and which of them belong to an answer. The first never does."""

    ids: np.ndarray
    is_answer: np.ndarray

    def inputs_and_targets(self) -> tuple[np.ndarray, np.ndarray]:
        """Each id but the last, and the id after it if that is in an answer, or else −1."""
        return self.ids[:-1], np.where(self.is_answer, self.ids, -1)[1:]


@dataclasses.dataclass(frozen=True)
class TextEncoder:
    """How a model reads prompts and conversations.

    Attributes:
        opening: The ids that a public model reads before any prompt. None stands for a model of
            our own, which has read an end of text before every text.
        config: Its `tokenizer_config.json`, with any chat template.
    """

    tokenizer: Tokenizer
    opening: list[int] | None
    config: Mapping[str, Any]

    def prompt(self, text: str) -> list[int]:
        """The ids of a prompt, after the opening ones unless it spells those out."""
        ids, opening, end = self.tokenizer.encode(text).tolist(), self.opening, [self.tokenizer.end]
        if opening is None:
            return end + ids
        return (ids if ids[: len(opening)] == opening else opening + ids) or end

    def chat(self, messages: Messages, *, prompt: bool, tools: Any = None) -> list[int]:
        """The ids of a conversation. Its template writes any opening token."""
        text = chat.render(self.config, messages, prompt=prompt, tools=tools)
        return self.tokenizer.encode(text).tolist()

    def completed(self, prompt: str, completion: str, *, end: bool) -> EncodedExample:
        """The two are encoded as one text. A token that spans both counts for the completion."""
        before, ids = self.prompt(prompt), self.prompt(prompt + completion)
        ids += [self.tokenizer.end] * end
        if not (start := _shared_length(before, ids)):
            ids, start = [self.tokenizer.end, *ids], 1
        return EncodedExample(np.array(ids, np.int32), np.arange(len(ids)) >= start)

    def conversation(self, messages: Messages, first: int, tools: Any) -> list[EncodedExample]:
        """The assistant's answers from message `first` on.

        That is one example, unless the template rewrites earlier turns, as Qwen3's drops their
        reasoning. An answer then begins a new example, so it follows what it would in use.
        """
        examples: list[EncodedExample] = []
        for turn in range(max(first, 1), len(messages)):
            if messages[turn]["role"] == "assistant":
                before = self.chat(messages[:turn], prompt=True, tools=tools)
                ids = self.chat(messages[: turn + 1], prompt=False, tools=tools)
                is_answer = np.arange(len(ids)) >= max(_shared_length(before, ids), 1)
                if examples and (earlier := examples[-1].ids.tolist()) == ids[: len(earlier)]:
                    is_answer[: len(earlier)] = examples.pop().is_answer
                examples.append(EncodedExample(np.array(ids, np.int32), is_answer))
        require(examples, "No message of the assistant's follows another, so there is no answer.")
        return examples


def fields(reader: Reader) -> list[str]:
    """The columns that make the first table fine-tuning data, or none if it is not."""
    if not reader.tables:
        return []
    (path, kind), chosen = next(iter(reader.tables.items())), reader.settings.field
    names = {name.lower() for name in tables.columns(path, kind, reader.settings.encoding)}
    if chosen == DEFAULT_FIELD and chosen in names:
        return []
    for own in (["messages"], ["prompt", "completion"]):
        if names >= set(own) and chosen in (DEFAULT_FIELD, own[-1]):
            return own
    return []


def texts(rows: Sequence[Row]) -> Iterator[str]:
    """The rows' prompts and completions, to learn a tokeniser from."""
    return (cell for _, cells in rows for cell in cells[:-1] if isinstance(cell, str))


def of_file(reader: Reader, encoder: TextEncoder) -> list[EncodedExample]:
    """The examples of all the reader's files."""
    return encoded(_rows(reader, reader.layout.files), encoder)


def checksum(splits: Sequence[Sequence[Row]], tokenizer: Tokenizer) -> str:
    """A SHA-256 of the rows and the vocabulary. The ids would not do: a template may add a date."""
    cells = [[own for _, own in rows] for rows in splits]
    return hashlib.sha256(_canonical([list(tokenizer.words), cells]).encode()).hexdigest()


def packed(examples: Sequence[EncodedExample], context: int) -> tuple[packing.Rows, int]:
    """Rows of `context` inputs, and how many examples had their end cut off to fit."""
    pairs = [example.inputs_and_targets() for example in examples]
    kept = [(ids[:context], own[:context]) for ids, own in pairs if own[:context].max() >= 0]
    require(kept, f"No answer begins within context={context} tokens. Raise the context.")
    cut = sum(len(ids) > context for ids, _ in pairs)
    return packing.pack(packing.Sequences.of(kept), context), cut


def _rows(reader: Reader, files: Sequence[Path]) -> list[Row]:
    own, rows = fields(reader), []
    for path in files:
        require(
            path in reader.tables, f"{path} is plain text, but other files are fine-tuning data."
        )
        kind, unit = reader.tables[path], "row" if reader.tables[path] == "parquet" else "line"
        for number, cells in tables.rows(
            path, kind, own, reader.settings.encoding, optional=["tools"]
        ):
            rows.append((f"{path}, {unit} {number}", cells))
    require(rows, f"{files[0]} has no rows.")
    return rows


def split_rows(reader: Reader) -> list[list[Row]]:
    """The rows of the train, the valid and the test split."""
    found = [_rows(reader, files) if files else [] for files in reader.layout.splits]
    if not (cut := reader.cut):
        return found
    pool = found[TRAIN]
    hashes = np.array([holdout.content_hash([_canonical(cells)])[0] for _, cells in pool])
    require(
        len(set(hashes)) > len(cut),
        f"{reader.layout.name(TRAIN)} has too few different rows to hold some out. Give more rows, "
        "or data.valid and data.test.",
    )
    if reader.settings.holdout == "hash":
        chosen = holdout.by_hash(hashes, cut, HELD_OUT_PARTS)
    else:
        chosen = holdout.in_order(len(pool), cut, HELD_OUT_PARTS)
    for split in (TRAIN, *cut):
        found[split] = [pool[index] for index in np.flatnonzero(chosen == split)]
    return found


def _canonical(cells: Any) -> str:
    return json.dumps(cells, sort_keys=True, default=str)


def encoded(rows: Sequence[Row], encoder: TextEncoder) -> list[EncodedExample]:
    """The rows' examples. A bad row is refused with its line."""
    examples = []
    for where, (*cells, tools) in rows:
        try:
            examples += _examples(cells, _parsed(tools) or None, encoder)
        except InputError as error:
            raise InputError(f"{where}: {error}") from None
    return examples


def _examples(cells: Sequence[Any], tools: Any, encoder: TextEncoder) -> list[EncodedExample]:
    if len(cells) == 1:
        return encoder.conversation(chat.checked(_parsed(cells[0])), 0, tools)
    prompt, completion = cells
    if isinstance(prompt, list):
        messages = chat.checked(prompt) + chat.checked(completion)
        return encoder.conversation(messages, len(prompt), tools)
    require(
        isinstance(prompt, str) and isinstance(completion, str),
        f"A prompt and its completion must be text, not {prompt!r:.40} and {completion!r:.40}.",
    )
    return [encoder.completed(prompt, completion, end=True)]


def _parsed(cell: Any) -> Any:
    """A CSV file holds a list as JSON."""
    try:
        return json.loads(cell) if cell and isinstance(cell, str) else cell
    except ValueError as error:
        raise InputError(f"{cell!r:.40} is no list, and no JSON of one ({error}).") from None


def _shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    differing = (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differing, min(len(first), len(second)))
