"""Writes a fine-tuned model as a folder that transformers loads."""

import argparse

from softmax_lab.cli import flags
from softmax_lab.terminal import say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_workdir(parser)
    parser.add_argument("--to", required=True, metavar="FOLDER", help="a new or an empty folder")
    flags.add_checkpoint(parser)


def run(args: argparse.Namespace) -> int:
    from softmax_lab.tasks.language_model import LanguageModel, export
    from softmax_lab.training.resuming import open_run

    saved = open_run(args.workdir, args.checkpoint)
    export.save_pretrained(LanguageModel.from_run(saved), args.to)
    say(f"Wrote {args.to}. Load it with transformers' AutoModelForCausalLM.from_pretrained.")
    return 0
