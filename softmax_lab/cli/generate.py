"""Continues a prompt with the language model in a run folder."""

import argparse
import math
from typing import TYPE_CHECKING

from softmax_lab.cli import flags
from softmax_lab.errors import require
from softmax_lab.training.terminal import plain

if TYPE_CHECKING:
    from softmax_lab.tasks.language_model import LanguageModel

MAX_LENGTH = 100_000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_workdir(parser)
    parser.add_argument("--prompt", default="", metavar="TEXT", help="the text to continue")
    parser.add_argument("--length", type=int, default=60, help="tokens to add (default: 60)")
    parser.add_argument(
        "--temperature", type=float, default=1.0, help="0 takes the likeliest token (default: 1)"
    )
    parser.add_argument("--seed", type=int, default=0, help="the sample's seed (default: 0)")


def run(args: argparse.Namespace) -> int:
    require(1 <= args.length <= MAX_LENGTH, f"--length must be from 1 to {MAX_LENGTH:,}.")
    require(0 <= args.temperature < math.inf, "--temperature must be a number, at least 0.")
    require(0 <= args.seed < 2**31, "--seed must be at least 0 and below 2**31.")
    model = open_language_model(args.workdir)
    options = {"length": args.length, "temperature": args.temperature, "seed": args.seed}
    print(plain(model.generate(args.prompt, **options)))
    return 0


def open_language_model(workdir: str) -> "LanguageModel":
    """The model in a run folder, which needs no corpus."""
    from softmax_lab.training.saved_run import open_run

    saved = open_run(workdir)
    require(
        saved.settings.task == "language_model",
        f"This needs a language model, and the run in {workdir} is a {saved.settings.task} run.",
    )
    from softmax_lab.tasks.language_model import LanguageModel

    return LanguageModel.from_run(saved)
