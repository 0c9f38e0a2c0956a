"""From settings to the `Task` that the training loop runs."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from softmax_lab import heads
from softmax_lab import variants as call_strings
from softmax_lab.data import sources
from softmax_lab.data.corpus import Corpus
from softmax_lab.data.tokenizers import SubwordTokenizer
from softmax_lab.data.tokenizers import registry as tokenizer_names
from softmax_lab.data.vocabulary import Vocabulary
from softmax_lab.errors import require
from softmax_lab.models.pretrained import Pretrained
from softmax_lab.tasks import stored_head
from softmax_lab.tasks.language_model import pretrained, restoring, warm_start, windows
from softmax_lab.tasks.language_model.inference import LanguageModel
from softmax_lab.tasks.language_model.network import Network, assemble, fill_variants, make_body
from softmax_lab.tasks.language_model.public_tokenizer import tokenizer_of
from softmax_lab.tasks.language_model.settings import LanguageModelSettings
from softmax_lab.tasks.task import BY_POSITION, Evaluation, History, Params, SavedRun, Task

SAMPLE_LENGTH = 60


def build(settings: LanguageModelSettings, history: History) -> Task:
    """Loads the corpus and makes the network, or takes the head from the run being resumed."""
    # A run that has a checkpoint holds all that it needs of its public model.
    public = None
    if settings.pretrained and not history.resumed:
        public = Pretrained.at(settings.pretrained)
        settings = settings.with_published(public)
    body, variants = make_body(settings), fill_variants(settings)
    tokenizer = tokenizer_of(public) if public else _kept(settings, history)
    corpus = sources.load(settings.data, tokenizer=tokenizer)
    if settings.freeze_body and call_strings.parse(variants["model"]).arguments.get("dropout"):
        warnings.warn("model.dropout has no effect under freeze_body.", stacklevel=2)
    batch_size, context, size = settings.batch_size, settings.context, len(corpus.train)
    require(
        history.resumed or size >= batch_size * context,
        f"The corpus is too small: its {size:,} training tokens do not fill one batch of "
        f"batch_size × context = {batch_size} × {context}. Lower those, or give more text.",
    )
    inherited: Callable[[], Params] | None = None
    if history.resumed:
        vocabulary = restoring.vocabulary(history.resumed)
        network = restoring.network(history.resumed, vocabulary)
    else:
        vocabulary = corpus.vocabulary
        if settings.init_from:
            warm_start.require_same_holdout(
                history.open_run(settings.init_from), settings, corpus.checksum()
            )
        network, inherited = _new_network(settings, vocabulary, history, public)
    carry = functools.partial(body.initial_carry, batch_size)
    is_stateful = bool(jax.tree.leaves(jax.eval_shape(carry)))
    row_sharded = _row_sharded(settings, network)

    def init(key: PRNGKeyArray, **given: Any) -> Params:
        params = {part: dict(tree) for part, tree in (network.init(key) | given).items()}
        for part, name in row_sharded:
            table = params[part][name]
            extra = -len(table) % settings.table_shards
            params[part][name] = jnp.pad(table, [(0, extra)] + [(0, 0)] * (table.ndim - 1))
        return params

    def draw(constants: Any, key: PRNGKeyArray, step: Array) -> Any:
        if is_stateful:
            return jnp.arange(batch_size), jnp.full(batch_size, step)
        return windows.draw_places(size, batch_size, key)

    def read(drawn: Any) -> np.ndarray:
        if is_stateful:
            starts = windows.consecutive_starts(size, batch_size, context, *drawn)
        else:
            starts = windows.random_starts(size, drawn)
        ids, opening = (
            windows.read(corpus.train, starts, context, body.history),
            corpus.tokenizer.opening,
        )
        if opening is not None:  # Such a model has never read a window without it.
            ids[ids[:, 1] != opening, 0] = opening
        return ids

    def evaluate(params: Params, final: bool) -> Evaluation:
        model = LanguageModel(settings, corpus.tokenizer, vocabulary.counts, network, params)
        return _evaluate(model, corpus, settings.seed, final)

    def warm_params() -> Params:
        assert inherited
        with jax.set_mesh(None):
            return jax.device_get(jax.jit(init)(jax.random.key(settings.seed), **inherited()))

    assets, tables = stored_head.contents(network.head)
    if sources.is_synthetic(settings.data.source):
        variants["data.source"] = sources.SYNTHETIC.fill(settings.data.source)
    if filled := tokenizer_names.fill(settings.data.tokenizer):
        variants["data.tokenizer"] = filled
    return Task(
        init=init,
        batch=draw,
        read=read,
        loss_and_grad=lambda constants, *rest: constants["network"].loss_and_grad(*rest),
        evaluate=evaluate,
        best_by="valid/perplexity",
        tokens_per_step=batch_size * context,
        initial_params=warm_params if inherited else None,
        constants={"network": network},
        carry=carry,
        frozen=("input", "body") if settings.freeze_body else (),
        table_shards=settings.table_shards,
        row_sharded=row_sharded,
        variants=variants | {"head": network.head.spec},
        facts={
            **stored_head.facts(network),
            "data_checksum": corpus.checksum(),
            "splits": corpus.report(),
        },
        assets=corpus.tokenizer.assets(vocabulary.counts) | assets,
        tables=tables,
    )


def _kept(settings: LanguageModelSettings, history: History) -> SubwordTokenizer | None:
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
        options["vectors"] = public.weights(np.asarray)["input"]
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


def _evaluate(model: LanguageModel, corpus: Corpus, seed: int, final: bool) -> Evaluation:
    scalars, images = model.diagnose(corpus.valid)
    scalars["valid/perplexity"] = model.surprisal(corpus.valid).perplexity()
    if not final:
        return Evaluation(scalars, images=images)
    test = model.surprisal(corpus.test)
    curves = {"perplexity_by_rank": test.by_rank(corpus.counts), BY_POSITION: test.by_position()}
    return Evaluation(
        scalars | model.metrics("test", test, corpus.test_bytes),
        curves={f"test/{name}": curve for name, curve in curves.items() if curve},
        images=images,
        texts={"sample": model.generate("", length=SAMPLE_LENGTH, seed=seed)},
    )
