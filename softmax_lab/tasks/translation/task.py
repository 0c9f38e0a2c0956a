"""Translates sentences with an encoder and a decoder."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from softmax_lab import heads
from softmax_lab.data import parallel
from softmax_lab.errors import require
from softmax_lab.models.encoder_decoder import MODELS
from softmax_lab.tasks import stored_head
from softmax_lab.tasks.model_setup import model_variants
from softmax_lab.tasks.task import Evaluation, History, Params, SavedRun, Task
from softmax_lab.tasks.translation import inference, packing
from softmax_lab.tasks.translation.inference import Translator, Vocabularies
from softmax_lab.tasks.translation.network import TranslationNetwork, assemble, make_body
from softmax_lab.tasks.translation.settings import TranslationSettings


def build(settings: TranslationSettings, history: History) -> Task:
    """Loads the pairs and makes the network, or takes the head from the run being resumed."""
    inference.require_sacrebleu()
    body = make_body(settings)
    corpus, inherited = parallel.load(settings.data), None
    if history.resumed:
        words, network = inference.read_run(history.resumed)
    else:
        sides = zip(*corpus.train, strict=True)
        words = Vocabularies(*(parallel.count_words(side, settings.data) for side in sides))
        target, width = words.target, body.width
        head = heads.make(settings.head, counts=target.counts, dim=width, words=target.words)
        network = assemble(body, len(words.source), head)
        if settings.init_from:
            network, inherited = _inherit(history.open_run(settings.init_from), words, network)
    rows = packing.pack(words.encode(corpus.train))
    count, size = len(rows.target), settings.batch_size
    steps_per_epoch = -(-count // size)
    order = np.random.default_rng(settings.seed).permutation(count)

    def draw(constants: Any, key: PRNGKeyArray, step: Array) -> Array:
        return (step % steps_per_epoch * size + jnp.arange(size)) % count

    def read(places: np.ndarray) -> packing.PairRows:
        return jax.tree.map(lambda leaf: leaf[order[places]], rows)

    def loss_and_grad(constants: Any, params: Params, carry: Any, *rest: Any) -> Any:
        return *constants["network"].loss_and_grad(params, *rest), carry

    def evaluate(params: Params, final: bool) -> Evaluation:
        model = Translator(settings, words, network, params)
        return _evaluate(model, corpus, final)

    assets, tables = stored_head.contents(network.head)
    vocabularies = {f"{side}_vocabulary": own.to_json() for side, own in words._asdict().items()}
    return Task(
        init=network.init,
        batch=draw,
        read=read,
        loss_weight=packing.PairRows.target_tokens,
        loss_and_grad=loss_and_grad,
        evaluate=evaluate,
        best_by="valid/perplexity",
        tokens_per_step=round(size * rows.target_tokens() / count),
        initial_params=inherited,
        constants={"network": network},
        variants=model_variants(MODELS, settings) | {"head": network.head.spec},
        facts={
            **stored_head.facts(network),
            "data_checksum": corpus.checksum(),
            "splits": corpus.report(),
            "train_pairs": len(corpus.train),
            "train_pairs_left_out": corpus.left_out,
            "steps_per_epoch": steps_per_epoch,
        },
        assets=vocabularies | assets,
        tables=tables,
    )


def _shapes(network: TranslationNetwork) -> Any:
    return jax.eval_shape(network.init, jax.random.key(0))


def _inherit(
    saved: SavedRun, words: Vocabularies, network: TranslationNetwork
) -> tuple[TranslationNetwork, Params]:
    their_words, theirs = inference.read_run(saved)
    require(
        all(list(a.words) == list(b.words) for a, b in zip(words, their_words, strict=True)),
        "The run in init_from has other vocabularies. Give the data.* settings that it had.",
    )
    require(
        stored_head.is_same(theirs.head.spec, network.head.spec)
        and _shapes(theirs) == _shapes(network),
        f"The run in init_from has other parameters. Give its model={saved.settings.model}, "
        f"head={theirs.head.spec} and attention.* settings.",
    )
    return dataclasses.replace(network, head=theirs.head), saved.params


def _evaluate(model: Translator, corpus: parallel.ParallelCorpus, final: bool) -> Evaluation:
    scalars, images = model.diagnose(corpus.valid[0].source)
    scalars["valid/perplexity"], _ = model.perplexity(corpus.valid)
    if not final:
        return Evaluation(scalars, images=images)
    scalars["test/perplexity"], scalars["test/tokens"] = model.perplexity(corpus.test)
    for split, pairs in [("valid", corpus.valid), ("test", corpus.test)]:
        found = model.search([pair.source for pair in pairs])
        scalars[f"{split}/bleu"] = inference.bleu(found, [pair.target for pair in pairs])
    sample = " ".join([*corpus.test[0].source, "→", *found[0]])
    return Evaluation(scalars, images=images, texts={"sample": sample})
