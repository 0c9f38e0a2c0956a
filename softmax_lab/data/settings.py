"""The config keys that say which files a task reads, and how."""

import dataclasses

from softmax_lab.data import formats, vocabulary
from softmax_lab.data.holdout import Holdout
from softmax_lab.data.tokenizers import registry
from softmax_lab.errors import require

DEFAULT_FIELD = "text"


@dataclasses.dataclass(frozen=True, kw_only=True)
class FileSettings:
    """The `data.*` keys that every task with files has.

    Attributes:
        source: A data set's name, a file, a folder or a glob.
        valid: The validation files, as a file, a folder or a glob. With this or with `test`, no
            name under `source` has a meaning.
        test: The test files, likewise.
        holdout: How a split without files is cut from the training files.
        format: That of every file. By default each file's suffix decides.
        encoding: That of the text files.
    """

    source: str = ""
    valid: str = ""
    test: str = ""
    holdout: Holdout = "hash"
    format: formats.Choice = ""
    encoding: str = "utf-8"


@dataclasses.dataclass(frozen=True, kw_only=True)
class DataSettings(FileSettings):
    """A language model's `data.*` keys.

    Attributes:
        field: The column of a table that holds the documents.
        tokenizer: A tokeniser's call string, or the path of a `tokenizer.json`.
        min_count: A word that is rarer than this in the training text becomes `<unk>`.
        max_vocab: The most words to keep, or 0 for all.
    """

    source: str = "sotu"
    field: str = DEFAULT_FIELD
    tokenizer: str = "words"
    min_count: int = 1
    max_vocab: int = 0

    def __post_init__(self) -> None:
        require(self.source, "data.source is empty. Give a name, a text file or a folder.")
        require(self.field, "data.field is empty. Name the column that holds the text.")
        vocabulary.check_limits(self.min_count, self.max_vocab)
        registry.check(self.tokenizer)
        if not registry.rule(self.tokenizer):
            self.require_whole_vocabulary()

    def require_whole_vocabulary(self) -> None:
        """Refuses the keys that trim a vocabulary of words, for a tokeniser that has its own."""
        require(
            (self.min_count, self.max_vocab) == (1, 0),
            "data.min_count and data.max_vocab apply to words, whitespace and characters. Any "
            "other tokeniser sets its own vocabulary, as bpe(vocab_size=8192) does: leave them at "
            "1 and 0.",
        )
