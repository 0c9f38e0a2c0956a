"""Compiles for an H100 without one, and puts the tables into the docs.

    make h100
    JAX_PLATFORMS=cpu .venv-h100/bin/python -m experiments.checks.h100 [SECTION ...]

A section is a module of this folder with a function `main`, which fails if a bound is broken.
Nothing is run or autotuned, so the times are modelled, and a real card's memory may differ.
"""

import argparse
import importlib
import pkgutil
from pathlib import Path


def main() -> None:
    names = [module.name for module in pkgutil.iter_modules([str(Path(__file__).parent)])]
    names = [name for name in names if name not in ("__main__", "cards", "program", "time_model")]
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=", ".join(names))
    sections = parser.parse_args().sections
    if unknown := set(sections) - set(names):
        parser.error(f"unknown sections: {', '.join(unknown)}")
    for name in sections or names:
        importlib.import_module(f"experiments.checks.h100.{name}").main()


if __name__ == "__main__":
    main()
