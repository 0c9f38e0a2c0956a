"""Which attention carries over to long inputs? Ten variants on six tasks, with five seeds.

    softmax-lab sweep --config=sweep_length --workdir=runs/length --parallel=2
    softmax-lab report runs/length --longest

A flag that names your own variant adds a row to the same table, and one that names a task a column:

    softmax-lab sweep --config=sweep_length --workdir=runs/length --import=mine.py \
        --config.model.positions=mine

The 55 runs take hours on a CPU, and `sweep_length_quick` has a few of them. See docs/length.md.
"""

from typing import Any

from ml_collections import ConfigDict

from softmax_lab import tasks, variants

Grid = dict[str, Any]

VARIANT_KEYS = ("model", "model.positions", "attention.scaling", "attention.normalizer")
TASK_KEYS = ("generator", "language")


def sizes(heads: int, others: str) -> str:
    """The arguments of the baseline transformer, which has ALiBi in half of its heads."""
    slopes = tuple(2 / 2**head if head < heads // 2 else 0 for head in range(heads))
    return f"(heads={heads}, {others}, positions=alibi(slopes={slopes}))"


RECIPES: list[Grid] = [
    {
        "generator": "copy(subsets=True)",
        "model": "transformer" + sizes(8, "width=64, head_dim=16, ffn_width=16"),
        "test_length": 256,
        "test_strings": 100,
        "steps": 3500,
        "learning_rate": 0.004,
    },
    {
        "generator": "reverse",
        "model": "transformer" + sizes(4, "width=48, layers=3, head_dim=16, ffn_width=16"),
        "train_length": 6,
        "test_length": 24,
        "test_strings": 500,
        "steps": 4000,
    },
    {
        "generator": "flip_flop",
        "model": "transformer" + sizes(4, "width=32, ffn_width=32"),
        "train_length": 32,
        "test_length": 2048,
        "curve_factor": 4,
        "steps": 1500,
    },
    {
        "generator": "recall(values=8)",
        "model": "transformer" + sizes(4, "head_dim=32, ffn_width=16, learn_embedding=False"),
        "train_length": 32,
        "test_length": 8192,
        "curve_factor": 4,
        "steps": 2500,
        "learning_rate": 0.004,
    },
    {
        "generator": "max_retrieval",
        "model": "set_reader(heads=1)",
        "test_length": 1024,
        "test_strings": 512,
        "curve_factor": 4,
        "steps": 4000,
        "batch_size": 32,
        "learning_rate": 0.007,
    },
    {
        "task": "formal_language",
        "language": "first",
        "model": "causal_transformer" + sizes(4, "width=32, ffn_width=32, dropout=0"),
        "min_train_length": 1,
        "test_length": 1000,
        "test_strings": 50,
        "steps": 800,
    },
]
"""Each task's baseline, chosen on another seed at no more than twice the training length."""


def rows(heads: int) -> list[Grid]:
    """How each variant differs from the baseline. None is tuned."""
    hard_alibi = {"model.positions": f"hard_alibi(local={3 * heads // 4})"}
    # As in its paper, ASEntmax scales only the heads that have no ALiBi.
    adaptive = f"adaptive_scalable(beta={tuple(int(h >= heads // 2) for h in range(heads))})"
    return [
        {},
        {"attention.scaling": "log_n"},
        {"attention.scaling": "power_n"},
        {"attention.normalizer": "entmax"},
        {"attention.scaling": adaptive, "attention.normalizer": "entmax"},
        hard_alibi,
        hard_alibi | {"attention.scaling": "log_n"},
        {"model.positions": "scale_invariant(rotary_share=0.75)"},
        {"model.positions": "forgetting"},
        {"model.positions": "none", "attention.normalizer": "stick_breaking"},
    ]


def get_config() -> ConfigDict:
    """What all runs share, unless a recipe says otherwise."""
    return ConfigDict(
        {
            "task": "sequences",
            "replicas": 5,
            "train_length": 16,
            "test_strings": 2048,
            "batch_size": 16,
            "optimizer": "adam(b2=0.98)",
            "learning_rate": 0.005,
            "schedule": "cosine",
            "clip_norm": 1.0,
            "log_every": 100,
            "eval_every": 10_000,
            "inspect_length": 0,
        }
    )


def get_sweep(flags: Grid, recipes: list[Grid] = RECIPES) -> list[Grid]:
    """Every variant on every task, or the part of that to which the command's flags apply."""
    for key in flags.keys() & TASK_KEYS:  # A new task gets the first recipe of its kind.
        kind = [recipe for recipe in RECIPES if key in recipe]
        recipes = [recipe for recipe in kind if name(recipe[key]) == name(flags[key])] or kind[:1]
    if "model" in flags:
        recipes = [recipe for recipe in recipes if takes(recipe, flags["model"])] or recipes
    # A key of the grid is part of the folder's name, so these flags get folders of their own.
    own = {key: flags[key] for key in flags if key.startswith(VARIANT_KEYS + TASK_KEYS)}
    grids = []
    for recipe in recipes:
        heads = variants.parse(recipe["model"]).arguments["heads"]
        grids += [
            recipe | row | own for row in ([{}] if own.keys() & VARIANT_KEYS else rows(heads))
        ]
    return [grid for grid in grids if not needs_order(grid) or name(grid["model"]) != "set_reader"]


def takes(recipe: Grid, model: Any) -> bool:
    """Whether a model can be trained on this task."""
    if name(model) == "set_reader":
        return name(recipe["model"]) == "set_reader"
    return name(model) in tasks.models(recipe.get("task", "sequences")).names()


def needs_order(grid: Grid) -> bool:
    """Whether a variant reads positions, which the items of a set do not have."""
    return "model.positions" in grid or grid.get("attention.normalizer") == "stick_breaking"


def name(call: Any) -> str:
    """The name in a call string, or in the first one of a `--grid` axis."""
    return variants.parse(str(call[0] if isinstance(call, list | tuple) else call)).name
