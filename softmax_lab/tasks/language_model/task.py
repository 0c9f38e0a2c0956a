"""Predicts the next token of a text, or the answers in conversations."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray

from softmax_lab import heads
from softmax_lab import variants as call_strings
from softmax_lab.data import sources
from softmax_lab.data.tokenizers import SubwordTokenizer
from softmax_lab.data.tokenizers import registry as tokenizer_names
from softmax_lab.data.vocabulary import Vocabulary
from softmax_lab.models.pretrained import Pretrained
from softmax_lab.tasks import stored_head
from softmax_lab.tasks.language_model import (
    pretrained,
    public_tokenizer,
    restoring,
    training_data,
    warm_start,
)
from softmax_lab.tasks.language_model.inference import LanguageModel
from softmax_lab.tasks.language_model.network import Network, assemble, fill_variants, make_body
from softmax_lab.tasks.language_model.settings import LanguageModelSettings
from softmax_lab.tasks.task import Evaluation, History, Params, SavedRun, Task


def build(settings: LanguageModelSettings, history: History) -> Task:
    """Loads the corpus and makes the network, or takes the head from the run being resumed."""
    # A run that has a checkpoint holds all that it needs of its public model.
    public = None
    if settings.pretrained and not history.resumed:
        public = Pretrained.at(settings.pretrained)
        settings = settings.with_published(public)
    body, variants = make_body(settings), fill_variants(settings)
    tokenizer = (
        public_tokenizer.tokenizer_of(public) if public else _inherited_tokenizer(settings, history)
    )
    published = history.resumed.assets.get("published", {}) if history.resumed else {}
    published = public_tokenizer.published(public) if public else published
    data = training_data.load(settings, body, tokenizer, published, is_new=not history.resumed)
    if settings.freeze_body and call_strings.parse(variants["model"]).arguments.get("dropout"):
        warnings.warn("model.dropout has no effect under freeze_body.", stacklevel=2)
    inherited: Callable[[], Params] | None = None
    if history.resumed:
        vocabulary = restoring.vocabulary(history.resumed)
        network = restoring.network(history.resumed, vocabulary)
    else:
        vocabulary = Vocabulary(data.tokenizer.words, data.counts)
        if settings.init_from:
            warm_start.require_same_holdout(
                history.open_run(settings.init_from), settings, data.facts["data_checksum"]
            )
        network, inherited = _new_network(settings, vocabulary, history, public)
    carry = functools.partial(body.initial_carry, settings.batch_size)
    row_sharded = _row_sharded(settings, network)

    def init(key: PRNGKeyArray) -> Params:
        return _padded(network.init(key), row_sharded, settings.table_shards, jnp.pad)

    def warm_params() -> Params:
        assert inherited
        given = inherited()

        def the_rest(key: PRNGKeyArray) -> Params:
            return {part: own for part, own in network.init(key).items() if part not in given}

        with jax.set_mesh(None):
            params = given | jax.device_get(jax.jit(the_rest)(jax.random.key(settings.seed)))
        return _padded(params, row_sharded, settings.table_shards, np.pad)

    def loss_and_grad(constants: Any, params: Params, carry: Any, batch: Any, key: Any) -> Any:
        return constants["network"].loss_and_grad(params, carry, data.as_rows(batch), key)

    def evaluate(params: Params, final: bool, stride: int | None = None) -> Evaluation:
        own = settings, data.tokenizer, vocabulary.counts, network, params
        return data.evaluate(LanguageModel(*own, published, data.facts), final, stride)

    assets, tables = stored_head.contents(network.head)
    assets |= {"published": published} if published else {}
    if sources.is_synthetic(settings.data.source):
        variants["data.source"] = sources.SYNTHETIC.fill(settings.data.source)
    if filled := tokenizer_names.fill(settings.data.tokenizer):
        variants["data.tokenizer"] = filled
    return Task(
        init=init,
        batch=data.draw,
        read=data.read,
        loss_weight=data.loss_weight,
        loss_and_grad=loss_and_grad,
        evaluate=evaluate,
        best_by="valid/perplexity",
        tokens_per_step=data.tokens_per_step,
        initial_params=warm_params if inherited else None,
        constants={"network": network},
        carry=carry,
        frozen=("input", "body") if settings.freeze_body else (),
        table_shards=settings.table_shards,
        row_sharded=row_sharded,
        variants=variants | {"head": network.head.spec},
        facts={**stored_head.facts(network), **data.facts},
        assets=data.tokenizer.assets(vocabulary.counts) | assets,
        tables=tables,
    )


def _inherited_tokenizer(
    settings: LanguageModelSettings, history: History
) -> SubwordTokenizer | None:
    """The subword tokeniser that the run's weights already depend on, if there is one.

    A resumed run has its own. One that starts from another's weights does not learn the same kind
    of tokeniser anew, since other text would give other ids.
    """
    earlier, wanted = history.resumed, tokenizer_names.fill(settings.data.tokenizer)
    if not earlier and settings.init_from and wanted:
        other = history.open_run(settings.init_from)
        earlier = other if _learnt_by(other) == wanted else None
    kept = restoring.tokenizer(earlier) if earlier else None
    return kept if isinstance(kept, SubwordTokenizer) else None


def _learnt_by(saved: SavedRun) -> str | None:
    return tokenizer_names.fill(restoring.settings(saved).data.tokenizer)


def _new_network(
    settings: LanguageModelSettings,
    vocabulary: Vocabulary,
    history: History,
    public: Pretrained | None,
) -> tuple[Network, Callable[[], Params] | None]:
    """The network, and what gives the parts of its parameters that it does not start afresh."""
    body, options = make_body(settings), {}
    if public and settings.word_vectors == settings.pretrained:
        options["vectors"] = np.asarray(public.weights()["input"])
    elif settings.word_vectors:
        earlier = history.open_run(settings.word_vectors)
        options["vectors"] = warm_start.word_vectors(earlier, vocabulary)
    head = heads.make(
        settings.head,
        counts=vocabulary.counts,
        dim=body.output_dim,
        words=vocabulary.words,
        **options,
    )
    form: dict[str, bool] = {}
    if public and not settings.freeze_body:  # On a frozen body, the head is all there is to train.
        form = pretrained.form_of_head(public, head)
        if settings.init_from:
            theirs = restoring.form_of_head(history.open_run(settings.init_from))
            form = {key: form[key] and theirs[key] for key in form}
    network = assemble(settings, vocabulary.words, body, head, **form)
    if not settings.init_from:
        return network, pretrained.inherit(public, settings, network) if public else None
    earlier = history.open_run(settings.init_from)
    network, params = warm_start.inherit(earlier, settings, network, vocabulary)
    return network, lambda: params


def _row_sharded(settings: LanguageModelSettings, network: Network) -> tuple[tuple[str, str], ...]:
    has = {
        ("input", "embedding"): True,
        ("head", "bias"): not network.unbiased,
        ("head", "embedding"): not network.tied,
    }
    return () if settings.table_shards == 1 else tuple(filter(has.get, has))


def _padded(params: Params, tables: Sequence[tuple[str, str]], shards: int, pad: Any) -> Params:
    """The parameters, with rows of zeros that make these tables divide into equal shards."""
    params = {part: dict(own) for part, own in params.items()}
    for part, name in tables:
        rows, *rest = params[part][name].shape
        params[part][name] = pad(params[part][name], [(0, -rows % shards)] + [(0, 0)] * len(rest))
    return params
