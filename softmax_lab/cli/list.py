"""Shows the bundled configs, and every variant with its arguments and their defaults."""

import argparse
import ast
import pkgutil
from pathlib import Path

from softmax_lab.terminal import plain

REGISTRIES = {
    "head": "softmax_lab.heads.registry:HEADS",
    "head.proposal": "softmax_lab.heads.vocabulary.proposals:PROPOSALS",
    "model": "softmax_lab.models:BODIES",
    "model.positions": "softmax_lab.attention.positions:POSITIONS",
    "model.positions.stretch": "softmax_lab.attention.positions_rotary:STRETCHES",
    "input_layer": "softmax_lab.models.inputs:INPUT_LAYERS",
    "attention.scaling": "softmax_lab.attention.scalings:SCALINGS",
    "attention.normalizer": "softmax_lab.attention.normalizers:NORMALIZERS",
    "language": "softmax_lab.formal.languages:LANGUAGES",
    "model (formal_language)": "softmax_lab.tasks.formal.classifier_models:MODELS",
    "model (scratchpad)": "softmax_lab.tasks.formal.scratchpad:MODELS",
    "generator": "softmax_lab.tasks.sequences.generators:GENERATORS",
    "model (sequences)": "softmax_lab.tasks.sequences.networks:MODELS",
    "model (translation)": "softmax_lab.models.encoder_decoder:MODELS",
    "model (next_item)": "softmax_lab.tasks.next_item.settings:MODELS",
    "formal.construct": "softmax_lab.formal.constructions:CONSTRUCTIONS",
    "optimizer": "softmax_lab.optim.registry:OPTIMIZERS",
    "schedule": "softmax_lab.optim.schedules:SCHEDULES",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass


def run(args: argparse.Namespace) -> int:
    print(plain(listing()), end="")
    return 0


def listing() -> str:
    """What the registries hold now."""
    from softmax_lab import tasks
    from softmax_lab.data import sources
    from softmax_lab.data.tokenizers import registry as tokenizers
    from softmax_lab.tasks.config import bundled_configs

    sections = {"--config": {name: _purpose(file) for name, file in bundled_configs().items()}}
    sections["task"] = {name: tasks.purpose(name) for name in tasks.TASKS.names()}
    registries = {title: pkgutil.resolve_name(path) for title, path in REGISTRIES.items()}
    for task in tasks.TASKS.names():
        if (models := tasks.models(task)).names() and models not in registries.values():
            registries[f"model ({task})"] = models
    sections |= {title: registry.describe() for title, registry in registries.items()}
    sections["data.source"] = {", ".join(sources.names()): "Or a file, a folder or a glob."}
    sections["data.tokenizer"] = tokenizers.describe()
    blocks = (
        [title, *(f"  {name}\n      {purpose}".rstrip() for name, purpose in entries.items())]
        for title, entries in sections.items()
    )
    return "\n\n".join(map("\n".join, blocks)) + "\n"


def _purpose(config: Path) -> str:
    return (ast.get_docstring(ast.parse(config.read_bytes())) or "").partition("\n")[0]
