"""What a new run takes from earlier ones: `init_from` and `word_vectors`."""

import dataclasses
import sys
from typing import Any, cast

import jax
import numpy as np

from softmax_lab.data.vocabulary import Vocabulary
from softmax_lab.errors import require
from softmax_lab.tasks import paths, stored_head
from softmax_lab.tasks.language_model import restoring
from softmax_lab.tasks.language_model.network import Network
from softmax_lab.tasks.language_model.settings import LanguageModelSettings
from softmax_lab.tasks.task import Params, SavedRun


def word_vectors(saved: SavedRun, vocabulary: Vocabulary) -> np.ndarray:
    """The earlier run's input embedding of each word, and its `<unk>` for a word that it lacks."""
    theirs, unknown = restoring.vocabulary(saved).ids, restoring.tokenizer(saved).unknown
    ids = [theirs.get(word, unknown) for word in vocabulary.words]
    require(
        None not in ids,
        "The run in word_vectors lacks some of this run's tokens, and has no unknown token to "
        "stand for them. Give the data.* settings that it was trained with.",
    )
    require(
        "embedding" in saved.params["input"],
        "word_vectors needs a run that was trained with input_layer=embedding.",
    )
    return np.asarray(saved.params["input"]["embedding"])[np.array(ids)]


def inherit(
    saved: SavedRun, settings: LanguageModelSettings, network: Network, vocabulary: Vocabulary
) -> tuple[Network, Params]:
    """The network, and the parts of its parameters that the earlier run supplies, unpadded.

    The earlier head goes on, with its own tables, if the settings ask for the same one. Heads with
    one row a word also take over each other's weights, unless the aim is to fit a new head to a
    frozen body.
    """
    theirs, size = restoring.vocabulary(saved), len(vocabulary)
    require(
        list(theirs.words) == list(vocabulary.words),
        f"The run in init_from has another vocabulary ({len(theirs):,} words; this one has "
        f"{size:,}). Give the data.* settings that it was trained with.",
    )
    source, earlier = restoring.network(saved, theirs), cast(LanguageModelSettings, saved.settings)
    params = {part: saved.params[part] for part in ("input", "body")}
    if "embedding" in params["input"]:
        params["input"] = {"embedding": params["input"]["embedding"][:size]}
    wanted = jax.eval_shape(network.init, jax.random.key(0))
    require(
        all(_shapes(params[part]) == _shapes(wanted[part]) for part in params),
        f"The run in init_from has parameters of other shapes. Give its model={earlier.model}, "
        f"input_layer={earlier.input_layer} and attention.* settings.",
    )
    then, now = (
        paths.resolved(s.word_vectors) if s.word_vectors else "" for s in (earlier, settings)
    )
    same = stored_head.is_same(source.head.spec, network.head.spec) and then == now
    by_word = source.head.tieable and network.head.tieable
    if same or (by_word and not network.frozen):
        head = source.head_params(saved.params)
        head = head | {"bias": np.zeros(size, np.float32)} if source.unbiased else head
        params["head"] = {
            name: head[name][:size] if by_word and name in ("embedding", "bias") else head[name]
            for name in wanted["head"]
        }
    else:
        print(
            f"The head {network.head.spec} starts afresh. From init_from, whose head is "
            f"{source.head.spec}, come only the input layer and the body.",
            file=sys.stderr,
        )
    return dataclasses.replace(network, head=source.head) if same else network, params


def require_same_holdout(saved: SavedRun, settings: LanguageModelSettings, checksum: str) -> None:
    """Refuses to hold out from a corpus what the earlier run may have been trained on."""
    then, now = restoring.settings(saved).data, settings.data
    is_same_source = paths.resolved(then.source) == paths.resolved(now.source)
    require(
        then.holdout == now.holdout
        or not is_same_source
        or saved.facts.get("data_checksum") == checksum,
        f"The run in init_from was trained on other parts of {now.source}, so this run would be "
        f"tested on its training text. Set data.holdout={then.holdout}.",
    )


def _shapes(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf.shape, tree)
