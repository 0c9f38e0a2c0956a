"""A public or fine-tuned model as a folder that transformers loads."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from softmax_lab.attention import NORMALIZERS, SCALINGS
from softmax_lab.attention.positions import POSITIONS
from softmax_lab.errors import require
from softmax_lab.heads.full import Full
from softmax_lab.models.architecture import Architecture
from softmax_lab.models.pretrained import export, files
from softmax_lab.models.pretrained.checkpoint import FAMILIES
from softmax_lab.models.pretrained.description import Config, Description
from softmax_lab.tasks.language_model.inference import LanguageModel

_FREE = ("dropout", "dtype", "remat", "causal", "learn_per_head", "scaling", "normalizer")
"""The options that change no logit, or that are compared on their own."""


def save_pretrained(model: LanguageModel, folder: str | os.PathLike[str]) -> None:
    """Writes the weights in float32, the config, the tokeniser and its chat template."""
    require(
        model.settings.pretrained,
        f"transformers cannot express model={model.settings.model}, which was trained from "
        "scratch. Only a run that began with `pretrained` can be exported.",
    )
    published, (head, head_params) = model.published_files(), model.trained_head
    config = {**published["config"], "dtype": "float32", "torch_dtype": "float32"}
    family = config["model_type"]
    about = FAMILIES[family].describe(Config(config))
    architecture = _require_expressible(model, about, family)

    table, output = model.params["input"]["embedding"], head_params["embedding"]
    rows = {"input": table[: head.vocab_size]}
    rows["output"] = rows["input"] if output is table else output[: head.vocab_size]
    config["tie_word_embeddings"] = output is table
    if family == "llama" and architecture.biases == "all":
        config |= {"attention_bias": True, "mlp_bias": True}

    documents: dict[str, Any] = {files.CONFIG: config, **_tokenizer_files(model, published)}
    if published["generation_config"]:
        documents["generation_config.json"] = published["generation_config"]
    weights = rows | {"body": model.params["body"]}
    export.write(folder, export.tensors(family, architecture, weights), documents)


def _require_expressible(model: LanguageModel, about: Description, family: str) -> Architecture:
    """Refuses, by its name, whatever sets the model apart from the published architecture."""

    def same(what: str, ours: Any, theirs: Any) -> None:
        require(
            ours == theirs,
            f"transformers cannot express {what}={ours} in a {family} model, which has {theirs}.",
        )

    head, head_params = model.trained_head
    require(isinstance(head, Full), f"transformers cannot express head={head.spec}.")
    same("the head's soft_cap", getattr(head, "soft_cap", None), about.soft_cap)
    require(
        head_params.get("bias") is None or not np.asarray(head_params["bias"]).any(),
        f"transformers cannot express the output bias that head={head.spec} has learnt. Fine-tune "
        "with head=full or sampled, and without freeze_body.",
    )
    attention = model.settings.attention
    same("attention.scaling", SCALINGS.fill(attention.scaling), SCALINGS.fill(about.scaling))
    normalizers = map(NORMALIZERS.fill, (attention.normalizer, about.normalizer))
    same("attention.normalizer", *normalizers)
    ours, theirs = model.network.body.architecture, Architecture(**about.options)
    for key, value in dataclasses.asdict(theirs).items():
        if key == "positions":
            same("model.positions", POSITIONS.fill(ours.positions), POSITIONS.fill(value))
        elif key not in _FREE:
            same(f"model.{key}", getattr(ours, key), value)
    require(
        theirs.biases != "all" or family in ("gpt2", "llama"),
        f"transformers cannot express biases in the feed-forward networks of a {family} model.",
    )
    return theirs


def _tokenizer_files(model: LanguageModel, published: Mapping[str, Any]) -> dict[str, Any]:
    config = dict(published["tokenizer_config"])
    documents = {files.TOKENIZER: getattr(model.tokenizer, "document", None)}
    if isinstance(config.get("chat_template"), str):
        documents[files.CHAT_TEMPLATE] = config["chat_template"]
    return documents | {"tokenizer_config.json": config}
