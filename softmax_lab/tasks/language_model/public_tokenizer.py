"""The tokeniser that a public model comes with, as transformers 5 builds it from the files."""

from collections.abc import Mapping
from typing import Any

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

    def optional(name: str) -> dict[str, Any]:
        return own.read_json(name) if own.find(name, optional=True) else {}

    config = optional("tokenizer_config.json")
    if "added_tokens_decoder" not in config:  # It has replaced two older files.
        added = {str(i): {"content": word} for word, i in optional("added_tokens.json").items()}
        config |= optional("special_tokens_map.json") | {"added_tokens_decoder": added}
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


def opening(tokenizer: Tokenizer) -> list[int]:
    """The special tokens, such as Llama's `<s>`, that a `tokenizer.json` puts before a text."""
    return _opening(getattr(tokenizer, "document", {}))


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
