"""Gives a prompt to a trained model, to continue or to translate."""

import argparse
import inspect
import math
from typing import Any

from softmax_lab.cli import flags
from softmax_lab.errors import require
from softmax_lab.terminal import plain

MAX_LENGTH, CHAT_LENGTH = 100_000, 256
SAMPLING: dict[str, Any] = {"length": 60, "temperature": 1.0, "seed": 0}
OPTIONAL = ("top_k", "top_p", "shortlist", "chat", "stop")
"""The flags that are passed on only if they are given."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_trained_model(parser)
    parser.add_argument("--prompt", default="", metavar="TEXT", help="to continue or translate")
    parser.add_argument("--length", type=int, help="tokens to add (default: 60; with --chat, 256)")
    parser.add_argument("--temperature", type=float, help="0 takes the likeliest (default: 1)")
    parser.add_argument("--top_k", type=int, metavar="K", help="draw from the K likeliest tokens")
    parser.add_argument(
        "--top_p", type=float, metavar="P", help="draw from the likeliest tokens that sum to P"
    )
    parser.add_argument(
        "--shortlist",
        action="store_true",
        default=None,
        help="find the likeliest tokens approximately, without reading the whole output layer",
    )
    parser.add_argument(
        "--chat", action="store_true", default=None, help="answer the prompt as a user's message"
    )
    parser.add_argument(
        "--nostop",
        dest="stop",
        action="store_false",
        default=None,
        help="continue past end-of-text tokens",
    )
    parser.add_argument("--seed", type=int, help="the sample's seed (default: 0)")


def run(args: argparse.Namespace) -> int:
    given = {key: value for key in (*SAMPLING, *OPTIONAL) if (value := vars(args)[key]) is not None}
    options = SAMPLING | ({"length": CHAT_LENGTH} if args.chat else {}) | given
    require(1 <= options["length"] <= MAX_LENGTH, f"--length must be from 1 to {MAX_LENGTH:,}.")
    require(0 <= options["temperature"] < math.inf, "--temperature must be a number, at least 0.")
    require(0 <= options["seed"] < 2**31, "--seed must be at least 0 and below 2**31.")
    require(options.get("top_k", 1) >= 1, "--top_k must be at least 1.")
    require(0 < options.get("top_p", 1) <= 1, "--top_p must be above 0 and at most 1.")
    flags.require_one_model(args)
    from softmax_lab import tasks
    from softmax_lab.training.memory import explaining_memory

    saved = flags.trained_model(args)
    with explaining_memory(saved.settings):
        generate = tasks.ability(saved, "generate", refusal="generates no text")
        wanted = inspect.signature(generate).parameters
        idle = [f"--{name}".replace("--stop", "--nostop") for name in given if name not in wanted]
        require(not idle, f"The task {saved.settings.task} takes no {', '.join(idle)}.")
        print(plain(generate(args.prompt, **{k: v for k, v in options.items() if k in wanted})))
    return 0
