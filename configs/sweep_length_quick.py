"""The two cheapest tasks of `sweep_length`, `flip_flop` and `first`, with all of its variants.

    softmax-lab sweep --config=sweep_length_quick --workdir=runs/length --parallel=2
    softmax-lab report runs/length --longest

It takes the same flags, and the whole study skips these runs if it is given the same folder.
"""

from typing import Any

from softmax_lab.tasks.config import read_file

TASKS = ("flip_flop", "first")
STUDY = read_file("sweep_length")
get_config = STUDY["get_config"]


def get_sweep(flags: dict[str, Any]) -> list[dict[str, Any]]:
    recipes = [r for r in STUDY["RECIPES"] if r.get("generator", r.get("language")) in TASKS]
    return STUDY["get_sweep"](flags, recipes)
