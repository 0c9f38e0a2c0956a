"""A public model's files, in a folder or on the Hugging Face hub. None of them is executed."""

import dataclasses
import json
import os
from pathlib import Path
from typing import Any

from softmax_lab.errors import InputError, local_path, require

CONFIG = "config.json"
TOKENIZER = "tokenizer.json"
CHAT_TEMPLATE = "chat_template.jinja"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"


@dataclasses.dataclass(frozen=True)
class Files:
    """The files of one model. Those of a hub name are downloaded as they are asked for.

    Attributes:
        source: The folder or the hub name, as the user gave it.
        folder: Where the files are, or will be.
        revision: The hub's commit, from which all the files come. None for a folder.
    """

    source: str
    folder: Path
    revision: str | None = None

    @classmethod
    def at(cls, source: str | os.PathLike[str]) -> "Files":
        """The model in this folder or, if there is no such folder, under this name on the hub."""
        name, path = os.fspath(source), local_path(source, "folder")
        require(not os.path.isfile(path), f"{name} is a file. Name the model's folder.")  # noqa: PTH113
        if os.path.isdir(path):  # noqa: PTH112 (pathlib's raises on a name that is too long)
            config = path / CONFIG if (path / CONFIG).is_file() else None
        else:
            config = _download(name, CONFIG, revision=None)
        if config is None:
            raise InputError(f"{name} is neither a run nor a model: it has no {CONFIG}.")
        # The hub's cache names each snapshot's folder after its commit.
        return cls(name, config.parent, None if config.parent == path else config.parent.name)

    def find(self, name: str, *, optional: bool = False) -> Path | None:
        """The path of one of the model's files, or None if it has no such file.

        Without a network, an `optional` file that is not in the hub's cache counts as absent.
        """
        if (self.folder / name).is_file():
            return self.folder / name
        return _download(self.source, name, self.revision, optional) if self.revision else None

    def read_json(self, name: str) -> dict[str, Any]:
        """The object in a JSON file that the model is known to have."""
        try:
            document = json.loads((self.folder / name).read_bytes())
        except ValueError as error:
            raise InputError(f"The {name} of {self.source} is not valid JSON: {error}") from None
        require(isinstance(document, dict), f"The {name} of {self.source} holds no JSON object.")
        return document

    def optional_json(self, name: str) -> dict[str, Any]:
        """The object in a JSON file, or an empty one if the model has no such file."""
        return self.read_json(name) if self.find(name, optional=True) else {}

    def shards(self) -> list[Path]:
        """The safetensors files that hold the weights between them."""
        # An index that is at hand comes first, since asking for the single file needs a network.
        has_index_only = (self.folder / INDEX).is_file() and not (self.folder / WEIGHTS).is_file()
        if not has_index_only and (single := self.find(WEIGHTS)):
            return [single]
        require(
            self.find(INDEX),
            f"{self.source} has neither {WEIGHTS} nor {INDEX}. Only safetensors are read, since a "
            "pickle such as pytorch_model.bin can run code. Convert it with `save_pretrained`.",
        )
        places = self.read_json(INDEX).get("weight_map")
        if not isinstance(places, dict):
            raise InputError(f"The {INDEX} of {self.source} has no weight_map.")
        return [self._shard(name) for name in sorted(set(map(str, places.values())))]

    def _shard(self, name: str) -> Path:
        path = self.find(name) if Path(name).name == name else None
        if path is None:
            raise InputError(f"The {INDEX} of {self.source} lists {name}, which is not beside it.")
        return path


def _download(model: str, file: str, revision: str | None, optional: bool = False) -> Path | None:
    """A file from the hub or from its local cache, or None if the model has no such file."""
    import huggingface_hub
    from huggingface_hub import errors

    no_folder = f"There is no folder {model}"
    try:
        return Path(huggingface_hub.hf_hub_download(model, file, revision=revision))
    except errors.HFValidationError:
        raise InputError(f"{no_folder}, and that is no name of a model on the hub.") from None
    except errors.GatedRepoError:
        raise InputError(
            f"{model} is gated. Accept its terms on the Hugging Face hub, and set HF_TOKEN."
        ) from None
    except errors.RepositoryNotFoundError:
        raise InputError(
            f"{no_folder}, and the Hugging Face hub has no model of that name. If it is private, "
            "set HF_TOKEN."
        ) from None
    except errors.LocalEntryNotFoundError as error:
        if optional:
            return None
        raise InputError(
            f"{no_folder}, and its {file} cannot be downloaded from the Hugging Face hub: there is "
            "no network, HF_HUB_OFFLINE is set, or the hub refused. Download the model elsewhere "
            f"with `hf download {model} --local-dir DIR`, and name that folder."
        ) from error
    except errors.EntryNotFoundError:
        return None
    except errors.HfHubHTTPError as error:
        raise InputError(f"The Hugging Face hub did not give {model}'s {file}: {error}") from None
    except Exception as error:  # Each version of the client has another library's errors.
        raise InputError(
            f"The download of {model}'s {file} broke off ({type(error).__name__}: {error}). Run "
            "the same command to go on with it."
        ) from error
