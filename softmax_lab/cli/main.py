"""The entry point. It picks the command, and turns what goes wrong into a message and a code."""

import argparse
import importlib
import io
import os
import signal
import sys
from collections.abc import Sequence

from absl import app, logging
from absl.flags import argparse_flags

from softmax_lab import __version__
from softmax_lab.cli import flags, process
from softmax_lab.errors import ExitCode, InputError
from softmax_lab.terminal import say

COMMANDS = {
    "train": "train a config, or resume its run",
    "sweep": "train many settings, here or on Slurm",
    "report": "compare the runs in a folder",
    "evaluate": "score a run on its test data or on a text file",
    "generate": "continue or translate a prompt with a trained model",
    "export": "write a fine-tuned model in transformers' format",
    "bench": "time every head on your corpus and device",
    "list": "show the bundled configs and every variant",
}


def main() -> None:
    """Runs the command in `sys.argv`, and exits."""
    process.keep_freed_memory()
    process.configure_libraries()
    if isinstance(sys.stdout, io.TextIOWrapper):  # As on stderr, what it cannot encode is escaped.
        sys.stdout.reconfigure(errors="backslashreplace")
    signal.signal(signal.SIGTERM, _leave)
    app.run(execute, flags_parser=lambda argv: parse(argv[1:]))


def parse(argv: Sequence[str]) -> argparse.Namespace:
    """Reads the flags. Those that `argparse` does not know are left in `extras`."""
    parser = argparse_flags.ArgumentParser(
        prog="softmax-lab", description="Train and compare softmax variants.", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, purpose in COMMANDS.items():
        module = importlib.import_module(f"softmax_lab.cli.{name}")
        command = commands.add_parser(
            name, help=purpose, description=module.__doc__, allow_abbrev=False
        )
        module.add_arguments(command)
        flags.add_import(command)
        command.set_defaults(run=module.run)
    args, extras = parser.parse_known_args(argv)
    args.extras = extras
    return args


def execute(args: argparse.Namespace) -> int:
    """Runs a command, and returns its exit code."""
    logging.set_verbosity(logging.FATAL)
    try:
        args.overrides = flags.read_overrides(args.extras, allowed="config" in args)
        with process.warnings_as_lines():
            flags.run_imports(args.imports)
            code = int(args.run(args))
        sys.stdout.flush()
        return code
    except InputError as error:
        say(f"Error: {error}")
        return ExitCode.BAD_INPUT
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        _end_output()
        return ExitCode.FAILED
    except OSError as error:
        _end_output()
        say(f"Error: {error}")
        say("Check the folder's free space and permissions, then run the same command again.")
        return ExitCode.FAILED
    except RuntimeError as error:
        if not str(error).startswith("Unable to initialize backend"):
            raise
        say(f"Error: {error}")
        return ExitCode.FAILED
    except KeyboardInterrupt:
        say("Interrupted.")
        return ExitCode.INTERRUPTED


def _end_output() -> None:
    """Drops the output if it cannot be written, which Python would otherwise try again at exit."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _leave(number: int, frame: object) -> None:
    """Ends a command that has nothing to save. An exception could be lost in a JAX callback."""
    os.write(2, b"Interrupted.\n")
    os._exit(ExitCode.INTERRUPTED)
