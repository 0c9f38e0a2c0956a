"""Renders a conversation with a model's own chat template, as transformers does."""

import datetime
import functools
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from softmax_lab.errors import InputError, require

ROLES = ("system", "developer", "user", "assistant", "tool")
Messages = Sequence[Mapping[str, Any]]


def checked(messages: Any) -> list[dict[str, Any]]:
    """The messages, less the null fields that Parquet gives to those that lack them."""
    shape = 'messages must be a list of objects such as {"role": "user", "content": "Hello"}.'
    require(isinstance(messages, list | tuple) and messages, shape)
    for message in messages:
        require(isinstance(message, Mapping) and "role" in message, shape)
        role, content = message["role"], message.get("content")
        require(role in ROLES, f"The role {role!r} is unknown. Use one of: {', '.join(ROLES)}.")
        require(
            isinstance(content, str) or message.get("tool_calls"),
            f"The content of a message must be text, but the {role}'s is {content!r:.40}.",
        )
    return [{key: value for key, value in own.items() if value is not None} for own in messages]


def render(
    tokenizer_config: Mapping[str, Any], messages: Messages, *, prompt: bool, tools: Any = None
) -> str:
    """The conversation's text. With `prompt`, it ends where the assistant's answer begins."""
    template = tokenizer_config.get("chat_template")
    if isinstance(template, list):  # Several, by name.
        named = {each["name"]: each["template"] for each in template}
        template = (tools and named.get("tool_use")) or named.get("default")
    require(
        template,
        "The model has no chat template, so it cannot read messages. Choose an instruction-tuned "
        "model, or give text: for fine-tuning, rows with a prompt and a completion.",
    )
    special = {
        key: token["content"] if isinstance(token, Mapping) else token
        for key, token in tokenizer_config.items()
        if key.endswith("_token") and isinstance(token, str | Mapping)
    }
    try:
        return _compiled(template).render(
            messages=messages, tools=tools, documents=None, add_generation_prompt=prompt, **special
        )
    except Exception as error:  # A template can raise any of Python's errors.
        raise InputError(f"The model's chat template fails: {error}") from None


@functools.cache
def _compiled(template: str) -> Any:
    from jinja2 import TemplateError, sandbox

    def refuse(message: str) -> NoReturn:
        raise TemplateError(message)

    environment = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    environment.globals["raise_exception"] = refuse
    environment.globals["strftime_now"] = lambda form: _today().strftime(form)
    # transformers' tag `generation` only marks the answers, so it becomes one that does nothing.
    plain = re.sub(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})", _without_effect, template)
    return environment.from_string(plain)


def _without_effect(tag: re.Match[str]) -> str:
    return f"{tag[1]}{'endwith' if tag[2] else 'with'}{tag[3]}"


@functools.cache
def _today() -> datetime.datetime:
    """One moment for the whole process, so that a conversation's turns agree at midnight."""
    return datetime.datetime.now()
