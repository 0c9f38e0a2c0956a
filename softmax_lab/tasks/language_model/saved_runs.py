"""Reads a language model back from its run folder."""

from typing import cast

from softmax_lab.data.vocabulary import Vocabulary
from softmax_lab.errors import require
from softmax_lab.tasks import stored_head
from softmax_lab.tasks.language_model.network import Network, assemble, make_body
from softmax_lab.tasks.language_model.settings import LanguageModelSettings
from softmax_lab.tasks.task import SavedRun


def vocabulary(saved: SavedRun) -> Vocabulary:
    """The run's vocabulary."""
    require(
        isinstance(saved.settings, LanguageModelSettings),
        f"This needs a language model's run, but that run's task is {saved.settings.task}.",
    )
    return Vocabulary.from_json(saved.assets["vocabulary"])


def network(saved: SavedRun, vocabulary: Vocabulary) -> Network:
    """The run's network."""
    settings = cast(LanguageModelSettings, saved.settings)
    return assemble(settings, vocabulary.words, make_body(settings), stored_head.read(saved))
