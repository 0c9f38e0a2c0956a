"""A public model: its description, its weights as our parameters, and its special tokens."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import jax
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from softmax_lab.errors import InputError, require
from softmax_lab.models.architecture import Architecture
from softmax_lab.models.pretrained import gpt2, llama
from softmax_lab.models.pretrained.description import Config, Description, Link
from softmax_lab.models.pretrained.files import CONFIG, Files
from softmax_lab.models.pretrained.tensors import Lazy, Tensors
from softmax_lab.models.transformer import Transformer
from softmax_lab.variants import Call

FAMILIES: dict[str, ModuleType] = {"gpt2": gpt2, **dict.fromkeys(llama.DEFAULTS, llama)}
"""By `model_type`. Each module has `describe`, `links`, `PREFIX` and `INPUT_TABLE`."""
OUTPUT_TABLE = "lm_head.weight"


@dataclasses.dataclass(frozen=True)
class Pretrained:
    """A model that we implement. Its weights are neither downloaded nor read before `weights`."""

    files: Files
    config: Config
    description: Description

    @classmethod
    def at(cls, source: str | os.PathLike[str]) -> "Pretrained":
        """The model in a folder or under a hub name. What we do not implement is refused."""
        files = Files.at(source)
        config = Config(files.read_json(CONFIG))
        require(
            "task" not in config.values or "model_type" in config.values,
            f"{files.source} is a run, not a hub model. Use it with --workdir, or train on from "
            "it with init_from, while pretrained names the model that it began with.",
        )
        with _blaming(files):
            family = config.get("model_type", str)
            config.one_of("model_type", *FAMILIES)
            for name in config.get("architectures", list, []):
                is_language_model = str(name).endswith(("ForCausalLM", "Model"))
                require(is_language_model, f"The architecture {name} is no language model.")
            for key in ("quantization_config", "auto_map"):
                require(not config.values.get(key), f"A model with {key} is not implemented.")
            description = FAMILIES[family].describe(config)
            config.require_all_known()
            Architecture(**description.options)  # It checks the ranges of the sizes.
        return cls(files, config, description)

    @property
    def model(self) -> str:
        """The call string of the body."""
        return str(Call("transformer", self.description.options))

    def end_of_text(self) -> int | None:
        """The id that ends a document, or the first of several, if the config gives one."""
        with _blaming(self.files):
            ids = self.config.get("eos_token_id", tuple[int, ...], ())
        return next((each for each in ids if 0 <= each < self.description.vocab_size), None)

    def weights(self) -> dict[str, Any]:
        """The float32 parameters, each `Lazy`: `{"input": table, "body": tree, "output": table}`.

        The two tables are one object if the model is tied.
        """
        name = self.config.get("model_type", str)
        a = Architecture(**self.description.options)
        family = FAMILIES[name]
        shards = self.files.shards()
        with _blaming(self.files):
            tensors, shapes, body = Tensors(shards), _shapes(a), dict[str, Lazy]()
            tables = self._tables(tensors, family.INPUT_TABLE)
            for link in family.links(a, name):
                body |= _linked(tensors, link, [shapes[path] for path in link.ours])
            tensors.require_all_read()
        return tables | {"body": {"transformer": unflatten_dict(body, sep="/")}}

    def _tables(self, tensors: Tensors, input_name: str) -> dict[str, Any]:
        shape = self.description.vocab_size, self.description.options["width"]
        names = [input_name, OUTPUT_TABLE]
        if self.description.tied:
            # It may be stored under either name, or under both. As in transformers, two tables
            # that differ stay apart.
            names = [name for name in names if name in tensors] or [input_name]
        first, *others = (Lazy(shape, tensors.stored(name, *shape)) for name in names)
        is_tied = self.description.tied and all(np.array_equal(first, each) for each in others)
        return {"input": first, "output": first if is_tied else others[0]}


def _shapes(a: Architecture) -> dict[str, tuple[int, ...]]:
    """The shape of each of the transformer's parameters. Every layer has those of the first."""
    first = dataclasses.replace(a, layers=1, global_layers=(), global_positions=None)
    inputs = jax.ShapeDtypeStruct((1, 1, a.width), np.float32)
    params = jax.eval_shape(Transformer(first).init, jax.random.key(0), inputs)["params"]
    return {
        path.replace("layer_0", f"layer_{index}"): leaf.shape
        for path, leaf in flatten_dict(params, sep="/").items()
        for index in range(a.layers)
    }


def _linked(tensors: Tensors, link: Link, shapes: list[tuple[int, ...]]) -> dict[str, Lazy]:
    """Our parameters of one link, by path."""
    ends = np.cumsum([shape[0] for shape in shapes]).tolist()
    stored = (ends[-1] // len(link.theirs), *shapes[0][1:])
    parts = [
        functools.partial(np.zeros, stored, np.float32)
        if link.optional and name not in tensors
        else tensors.stored(name, *(stored[::-1] if link.transposed else stored))
        for name in link.theirs
    ]

    def rows(start: int, stop: int) -> np.ndarray:
        whole = np.concatenate([read().T if link.transposed else read() for read in parts])
        return whole[start:stop] + np.float32(link.offset) if link.offset else whole[start:stop]

    return {
        path: Lazy(shape, functools.partial(rows, end - shape[0], end))
        for path, shape, end in zip(link.ours, shapes, ends, strict=True)
    }


@contextlib.contextmanager
def _blaming(files: Files) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"Cannot load {files.source}: {error}") from None
