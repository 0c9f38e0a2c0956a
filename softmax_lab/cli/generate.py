"""Continues a prompt with the language model in a run folder, or translates its lines."""

import argparse
import math
import re
from typing import Any

from softmax_lab.cli import flags
from softmax_lab.errors import require
from softmax_lab.training.terminal import plain

MAX_LENGTH = 100_000
SAMPLING: dict[str, Any] = {"length": 60, "temperature": 1.0, "seed": 0}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_workdir(parser)
    parser.add_argument("--prompt", default="", metavar="TEXT", help="to continue or translate")
    parser.add_argument("--length", type=int, help="tokens to add (default: 60)")
    parser.add_argument("--temperature", type=float, help="0 takes the likeliest (default: 1)")
    parser.add_argument("--seed", type=int, help="the sample's seed (default: 0)")


def run(args: argparse.Namespace) -> int:
    given = {name: value for name in SAMPLING if (value := getattr(args, name)) is not None}
    options = SAMPLING | given
    require(1 <= options["length"] <= MAX_LENGTH, f"--length must be from 1 to {MAX_LENGTH:,}.")
    require(0 <= options["temperature"] < math.inf, "--temperature must be a number, at least 0.")
    require(0 <= options["seed"] < 2**31, "--seed must be at least 0 and below 2**31.")
    from softmax_lab.tasks.language_model import LanguageModel
    from softmax_lab.tasks.translation import Translator
    from softmax_lab.training.saved_run import open_run

    saved = open_run(args.workdir)
    if saved.settings.task == "translation":
        require(not given, "A translation takes no --length, --temperature or --seed.")
        require(args.prompt.strip(), "Give the text to translate as --prompt=TEXT.")
        text = "\n".join(Translator.from_run(saved).translate(re.split("\r\n|\r|\n", args.prompt)))
    else:
        text = LanguageModel.from_run(saved).generate(args.prompt, **options)
    print(plain(text))
    return 0
