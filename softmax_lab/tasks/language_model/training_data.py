"""What a language model trains on: a running text, or examples of which only the answers count."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from softmax_lab.data import answers, packing, sources
from softmax_lab.data.documents import Reader
from softmax_lab.data.packing import Rows
from softmax_lab.data.splits import NAMES, TRAIN
from softmax_lab.data.tokenizers import SubwordTokenizer, Tokenizer
from softmax_lab.data.tokenizers import registry as tokenizer_names
from softmax_lab.errors import require
from softmax_lab.models.body import Body
from softmax_lab.models.causal_transformer import CausalTransformer
from softmax_lab.tasks.language_model import public_tokenizer, windows
from softmax_lab.tasks.language_model.inference import LanguageModel
from softmax_lab.tasks.language_model.settings import LanguageModelSettings
from softmax_lab.tasks.task import BY_POSITION, Evaluation

SAMPLE_LENGTH = 60


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainingData:
    """The parts of a `Task` that depend on the kind of data.

    Attributes:
        counts: How often each id is a training target.
        as_rows: On the device, turns what `read` gives into inputs and targets.
        evaluate: `(model, final, stride) -> Evaluation`.
    """

    tokenizer: Tokenizer
    counts: np.ndarray
    draw: Callable[[Any, PRNGKeyArray, Array], Any]
    read: Callable[[Any], Any]
    as_rows: Callable[[Any], Rows]
    evaluate: Callable[[LanguageModel, bool, int | None], Evaluation]
    tokens_per_step: int
    facts: Mapping[str, Any]
    loss_weight: Callable[[Any], Array] | None = None


def load(
    settings: LanguageModelSettings,
    body: Body,
    tokenizer: SubwordTokenizer | None,
    published: Mapping[str, Any],
    *,
    is_new: bool,
) -> TrainingData:
    """Reads `data.source`. A model's own `tokenizer` replaces `data.tokenizer`."""
    if not sources.is_synthetic(settings.data.source):
        reader = sources.reader_of(settings.data)
        if answers.fields(reader):
            return _examples(settings, body, reader, tokenizer, published)
    return _text(settings, body, tokenizer, is_new=is_new)


def _text(
    settings: LanguageModelSettings, body: Body, tokenizer: SubwordTokenizer | None, *, is_new: bool
) -> TrainingData:
    corpus = sources.load(settings.data, tokenizer=tokenizer)
    batch_size, context, size = settings.batch_size, settings.context, len(corpus.train)
    require(
        not is_new or size >= batch_size * context,
        f"The corpus is too small: its {size:,} training tokens do not fill one batch of "
        f"batch_size × context = {batch_size} × {context}. Lower those, or give more text.",
    )
    is_stateful = bool(jax.tree.leaves(jax.eval_shape(lambda: body.initial_carry(1))))

    def draw(constants: Any, key: PRNGKeyArray, step: Array) -> Any:
        if is_stateful:
            return jnp.arange(batch_size), jnp.full(batch_size, step)
        return windows.draw_places(size, batch_size, key)

    def read(drawn: Any) -> np.ndarray:
        if is_stateful:
            starts = windows.consecutive_starts(size, batch_size, context, *drawn)
        else:
            starts = windows.random_starts(size, drawn)
        ids = windows.read(corpus.train, starts, context, body.history)
        # A model with an opening token has never read a window without it.
        if (opening := corpus.tokenizer.opening) is not None:
            ids[ids[:, 1] != opening, 0] = opening
        return ids

    def evaluate(model: LanguageModel, final: bool, stride: int | None) -> Evaluation:
        scalars, images = model.diagnose(corpus.valid)
        scalars["valid/perplexity"] = model.surprisal(corpus.valid, stride=stride).perplexity()
        if not final:
            return Evaluation(scalars, images=images)
        test = model.surprisal(corpus.test, stride=stride)
        curves = {
            "perplexity_by_rank": test.by_rank(corpus.counts),
            BY_POSITION: test.by_position(),
        }
        sample = model.generate("", length=SAMPLE_LENGTH, seed=settings.seed, stop=False)
        return Evaluation(
            scalars | model.metrics("test", test, corpus.test_bytes),
            curves={f"test/{name}": curve for name, curve in curves.items() if curve},
            images=images,
            texts={"sample": sample},
        )

    return TrainingData(
        tokenizer=corpus.tokenizer,
        counts=corpus.counts,
        draw=draw,
        read=read,
        as_rows=lambda ids: Rows(ids[:, :-1], ids[:, body.history + 1 :], None),
        evaluate=evaluate,
        tokens_per_step=batch_size * context,
        facts={"data_checksum": corpus.checksum(), "splits": corpus.report()},
    )


def _examples(
    settings: LanguageModelSettings,
    body: Body,
    reader: Reader,
    tokenizer: SubwordTokenizer | None,
    published: Mapping[str, Any],
) -> TrainingData:
    name, batch_size = settings.data.tokenizer, settings.batch_size
    require(
        isinstance(body, CausalTransformer) and (tokenizer or not tokenizer_names.rule(name)),
        f"{settings.data.source} is fine-tuning data, which needs a transformer and a subword "
        "tokeniser. Set pretrained, or model=transformer with data.tokenizer=bpe.",
    )
    settings.data.require_whole_vocabulary()
    rows = answers.split_rows(reader)
    tokenizer = tokenizer or tokenizer_names.build(
        name, functools.partial(answers.texts, rows[TRAIN])
    )
    encoder = public_tokenizer.encoder(tokenizer, published, is_public=bool(settings.pretrained))
    examples = [answers.encoded(own, encoder) for own in rows]
    (train, valid, test), cut = zip(
        *(answers.packed(e, settings.context) for e in examples), strict=True
    )
    report = reader.layout.report([int(own.target_count()) for own in (train, valid, test)])
    for split, own, count in zip(NAMES, examples, cut, strict=True):
        report[split] |= {"examples": len(own), "cut": count}

    def read(drawn: Any) -> Rows:
        row, step = (own.astype(np.int64) for own in drawn)
        return packing.shuffled(train, step * batch_size + row, settings.seed)

    def evaluate(model: LanguageModel, final: bool, stride: int | None) -> Evaluation:
        require(stride is None, "Examples are scored whole, so a stride does not apply.")
        scalars = {"valid/perplexity": model.answers_surprisal(valid).perplexity()}
        if not final:
            return Evaluation(scalars)
        first = examples[-1][0]
        prompt = first.ids[: first.is_answer.argmax()][-settings.context :]
        sample = model.answer_to(prompt.tolist(), length=SAMPLE_LENGTH)
        scalars |= model.metrics("test", model.answers_surprisal(test), None)
        return Evaluation(scalars, texts={"sample": tokenizer.decode(prompt) + sample})

    return TrainingData(
        tokenizer=tokenizer,
        counts=np.bincount(train.targets[train.targets >= 0], minlength=len(tokenizer)),
        draw=lambda constants, key, step: (jnp.arange(batch_size), jnp.full(batch_size, step)),
        read=read,
        as_rows=lambda rows: rows,
        evaluate=evaluate,
        tokens_per_step=max(1, round(batch_size * train.target_count() / len(train.ids))),
        facts={"data_checksum": answers.checksum(rows, tokenizer), "splits": report},
        loss_weight=Rows.target_count,
    )
