"""A public model: its description, its weights as our parameters, and its special tokens."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import jax
import numpy as np

from softmax_lab.errors import InputError, require
from softmax_lab.models.architecture import Architecture
from softmax_lab.models.pretrained import gpt2, llama
from softmax_lab.models.pretrained.description import Config, Description
from softmax_lab.models.pretrained.files import CONFIG, Files
from softmax_lab.models.pretrained.tensors import Tensors
from softmax_lab.variants import Call

FAMILIES: dict[str, ModuleType] = {"gpt2": gpt2, "llama": llama, "qwen2": llama, "qwen3": llama}
"""By `model_type`. Each module has `describe`, `layer`, `outside_layers` and `INPUT_TABLE`."""
_OUTPUT_TABLE = "lm_head.weight"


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
            f"{files.source} is a run, not a public model. Use it with --workdir, or train on from "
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

    def weights(self, place: Callable[[np.ndarray], Any]) -> dict[str, Any]:
        """The float32 parameters: `{"input": table, "body": tree, "output": table}`.

        Args:
            place: Applied to each array as it is read, so that only one layer is ever held twice.

        Returns:
            The two tables are one array if the model is tied.
        """
        family = FAMILIES[self.config.get("model_type", str)]
        architecture, shards = Architecture(**self.description.options), self.files.shards()
        with _blaming(self.files):
            tensors = Tensors(shards)
            tables = self._tables(tensors, family.INPUT_TABLE, place)
            body = jax.tree.map(place, family.outside_layers(tensors, architecture))
            for index in range(architecture.layers):
                layer = family.layer(tensors, architecture, index)
                body[f"layer_{index}"] = jax.tree.map(place, layer)
            tensors.require_all_read()
        return tables | {"body": {"transformer": body}}

    def _tables(self, tensors: Tensors, input_name: str, place: Any) -> dict[str, Any]:
        shape = self.description.vocab_size, self.description.options["width"]
        names = [input_name, _OUTPUT_TABLE]
        if self.description.tied:
            # It may be stored under either name, or under both. As in transformers, two tables
            # that differ stay apart.
            names = [name for name in names if name in tensors] or [input_name]
        first, *others = (tensors.read(name, *shape) for name in names)
        table = place(first)
        is_tied = self.description.tied and all(np.array_equal(first, each) for each in others)
        return {"input": table, "output": table if is_tied else place(others[0])}


@contextlib.contextmanager
def _blaming(files: Files) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"Cannot load {files.source}: {error}") from None
