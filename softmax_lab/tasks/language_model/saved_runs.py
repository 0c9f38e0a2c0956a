"""What a language model keeps in its run folder, and how it is read back."""

from typing import Any, cast

from softmax_lab.data.vocabulary import Vocabulary
from softmax_lab.errors import require
from softmax_lab.heads.base import Head, from_state, to_state
from softmax_lab.tasks.language_model.network import Network, assemble, make_body
from softmax_lab.tasks.language_model.settings import LanguageModelSettings
from softmax_lab.tasks.task import SavedRun


def contents(vocabulary: Vocabulary, head: Head) -> tuple[dict[str, Any], dict[str, Any]]:
    """The task's `assets` and `tables`."""
    layout, tables = to_state(head)
    return {"vocabulary": vocabulary.to_json(), "head": layout}, {"head": tables}


def vocabulary(saved: SavedRun) -> Vocabulary:
    """The run's vocabulary."""
    require(
        isinstance(saved.settings, LanguageModelSettings),
        f"This needs a language model's run, but that run's task is {saved.settings.task}.",
    )
    return Vocabulary.from_json(saved.assets["vocabulary"])


def head(saved: SavedRun) -> Head:
    """The run's head, with the very tables that its parameters were trained for."""
    return from_state(saved.assets["head"], saved.tables.get("head", {}))


def network(saved: SavedRun, vocabulary: Vocabulary) -> Network:
    """The run's network."""
    settings = cast(LanguageModelSettings, saved.settings)
    return assemble(settings, vocabulary.words, make_body(settings), head(saved))
