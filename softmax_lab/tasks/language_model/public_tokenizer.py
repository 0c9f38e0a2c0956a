"""The tokeniser that a public model comes with, as transformers 5 builds it from the files."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from softmax_lab.data.answers import TextEncoder
from softmax_lab.data.tokenizers import SubwordTokenizer, Tokenizer
from softmax_lab.data.tokenizers.subwords import added_token
from softmax_lab.errors import require
from softmax_lab.models.pretrained import Pretrained, files

_ROLES = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")


def tokenizer_of(public: Pretrained) -> SubwordTokenizer:
    """The model's tokeniser, with an id for each row of its tables."""
    own, source = public.files, f"The tokeniser of {public.files.source}"
    require(
        own.find(files.TOKENIZER),
        f"{own.source} has no {files.TOKENIZER}. transformers writes one with "
        "`AutoTokenizer.from_pretrained(name).save_pretrained(folder)`.",
    )

    config = _config(own)
    require(
        not config.get("split_special_tokens"),
        f"{source}: split_special_tokens is not implemented.",
    )
    document = own.read_json(files.TOKENIZER)
    require(isinstance(document.get("model"), Mapping), f"{source} has no model.")
    document = _with_prefix_space(_with_added_tokens(document, config), config)

    opening = _opening(document)
    require(
        len(opening) <= 1, f"{source} opens a text with several tokens, which is not implemented."
    )
    # Many configs keep the default id of their class, which is then an ordinary word.
    end, named = public.end_of_text(), _spelling(config.get("eos_token"))
    is_special = end in [token["id"] for token in document["added_tokens"]]
    return SubwordTokenizer(
        document,
        end=end if is_special else named or None,
        otherwise=end,
        opening=opening[0] if opening else None,
        size=public.description.vocab_size,
        source=source,
    )


def published(public: Pretrained) -> dict[str, Any]:
    """The model's small files, which a run keeps so that it can chat, stop and be exported."""
    own = public.files
    config = _config(own)
    if template := own.find(files.CHAT_TEMPLATE, optional=True):
        config["chat_template"] = template.read_text("utf-8")
    return {
        "config": dict(public.config.values),
        "tokenizer_config": config,
        "generation_config": own.optional_json("generation_config.json"),
    }


def encoder(tokenizer: Tokenizer, published: Mapping[str, Any], *, is_public: bool) -> TextEncoder:
    """How the model reads prompts."""
    opening = _opening(getattr(tokenizer, "document", {})) if is_public else None
    return TextEncoder(tokenizer, opening, published.get("tokenizer_config", {}))


def end_tokens(tokenizer: Tokenizer, published: Mapping[str, Any]) -> list[int]:
    """The ids at which a text ends: the tokeniser's, and those of `generation_config.json`."""
    listed = published.get("generation_config", {}).get("eos_token_id")
    ids = [tokenizer.end, *([] if listed is None else np.ravel(listed).tolist())]
    named = _spelling(published.get("tokenizer_config", {}).get("eos_token"))
    return ids + [index for index, word in enumerate(tokenizer.words) if word == named]


def _config(own: files.Files) -> dict[str, Any]:
    """`tokenizer_config.json`, with the two older files that it has replaced."""
    config = own.optional_json("tokenizer_config.json")
    if "added_tokens_decoder" not in config:
        ids = own.optional_json("added_tokens.json")
        added = {str(index): {"content": word} for word, index in ids.items()}
        config |= own.optional_json("special_tokens_map.json") | {"added_tokens_decoder": added}
    return config


def _opening(document: Mapping[str, Any]) -> list[int]:
    last = document.get("post_processor") or {}
    ids: list[int] = []
    for step in last.get("processors", [last]):
        for piece in step.get("single", []):
            if "SpecialToken" not in piece:
                break
            ids += step["special_tokens"][piece["SpecialToken"]["id"]]["ids"]
    return ids


def _with_added_tokens(document: Mapping[str, Any], config: Mapping[str, Any]) -> dict[str, Any]:
    """Adds the tokens that only the config lists or names. A new one follows the last id."""
    added = {token["content"]: token for token in document.get("added_tokens", ())}
    vocabulary = document["model"].get("vocab", ())
    if not isinstance(vocabulary, Mapping):  # A unigram model lists each token with its score.
        vocabulary = {word: index for index, (word, _) in enumerate(vocabulary)}
    listed = sorted(config["added_tokens_decoder"].items(), key=lambda item: int(item[0]))
    named = [config.get(f"{role}_token") for role in _ROLES]
    named += [
        *(config.get("additional_special_tokens") or ()),
        *(config.get("extra_special_tokens") or ()),
    ]
    for token in [*(token for _, token in listed), *filter(None, named)]:
        if (word := _spelling(token)) not in added:
            unused = 1 + max([len(vocabulary) - 1, *(own["id"] for own in added.values())])
            entry = added_token(word, vocabulary.get(word, unused))
            options = {} if isinstance(token, str) else token
            added[word] = entry | {
                key: options[key] for key in entry.keys() & options.keys() - {"id"}
            }
    return {**document, "added_tokens": list(added.values())}


def _with_prefix_space(document: dict[str, Any], config: Mapping[str, Any]) -> dict[str, Any]:
    """Applies what the config says of the space before a text, and after a special token."""
    kind, splitter = str(config.get("tokenizer_class")), document.get("pre_tokenizer") or {}
    adds = config.get("add_prefix_space")
    if kind.startswith("GPT2") and splitter.get("type") == "ByteLevel":
        return document | {"pre_tokenizer": splitter | {"add_prefix_space": bool(adds)}}
    if kind.startswith("Llama") and splitter.get("type") in (None, "Metaspace"):
        scheme = "never" if adds is False else "always" if config.get("legacy") else "first"
        splitter = {
            "type": "Metaspace",
            "replacement": "▁",
            "prepend_scheme": scheme,
            "split": False,
        }
        return document | {"normalizer": None, "pre_tokenizer": splitter}
    return document


def _spelling(token: Any) -> str:
    """A config gives a token as its text, or as an object with its options."""
    return token["content"] if isinstance(token, Mapping) else token or ""
