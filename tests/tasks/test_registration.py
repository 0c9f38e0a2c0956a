"""Users' models and tasks, written with public names only. test_docs.py has the manual's own."""

import dataclasses
import json
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import softmax_lab
from softmax_lab import attention, formal, heads, tasks
from softmax_lab.cli.main import execute, parse
from softmax_lab.errors import InputError
from softmax_lab.tasks.config import read_settings
from softmax_lab.tasks.task import History
from tests.registries import restore_afterwards

KEY = jax.random.key(0)
ECHO = """
import dataclasses
import types

import softmax_lab


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings(softmax_lab.Settings):
    steps: int = 4
    devices: int = 1
    optimizer: str = "sgd"
    learning_rate: float = 1.0


def build():
    return softmax_lab.Task(
        init=lambda key: {"count": 0.0},
        batch=lambda constants, key, step: step[None],
        loss_and_grad=lambda constants, params, *_: (-params["count"], {"count": -1.0}, ()),
        evaluate=lambda params, final: softmax_lab.Evaluation({"test/count": params["count"]}),
        tokens_per_step=1,
    )


def load(saved):
    count = float(saved.params["count"])
    return types.SimpleNamespace(
        generate=lambda prompt, seed: f"{prompt} {count} {seed}",
        evaluate_text=lambda path: {"text/ratio": count / len(path) if path != "nan" else None},
    )


def get_config():
    return softmax_lab.default_config("echo")


softmax_lab.register_task("echo", Settings, build, load=load)
"""


@pytest.fixture(autouse=True)
def _leave_no_trace(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    restore_afterwards(monkeypatch)


def build(config, **overrides):
    overrides = {key.replace("__", "."): value for key, value in overrides.items()}
    settings = read_settings(softmax_lab.load_config(config, overrides))
    return tasks.build(settings, History(None, None))


def test_commands_ask_a_user_s_task_what_it_can_do(capsys):
    def run(*arguments):
        code = execute(parse([*arguments, "--import=echo.py", "--workdir=run"]))
        return code, "".join(capsys.readouterr())

    Path("echo.py").write_text(ECHO)
    assert run("train", "--config=echo.py")[0] == 0, "One file is both the import and the config."
    assert json.loads(Path("run/summary.json").read_text())["metrics"]["test/count"] == 4
    assert run("generate", "--prompt=hi", "--seed=3") == (0, "hi 4.0 3\n")
    assert "0.8" in run("evaluate", "--text=a.txt")[1]
    assert run("evaluate", "--text=nan")[0] == 3
    assert "takes no --length." in run("generate", "--length=3")[1]
    assert "takes no --encoding" in run("evaluate", "--text=a.txt", "--encoding=gbk")[1]
    kind = tasks.TASKS.function("echo")
    tasks.TASKS._functions["echo"] = dataclasses.replace(kind, load=None)
    assert "echo, which generates no text" in run("generate")[1]


class Mean(nn.Module):
    mask: bool = True
    outputs: tuple[int, ...] = ()

    @nn.compact
    def __call__(self, symbols, lengths, train=False):
        real = (jnp.arange(symbols.shape[1]) < lengths[:, None]) | (not self.mask)
        x = nn.Dropout(0.5, deterministic=not train)(nn.Embed(2, 1)(symbols)[..., 0])
        return x.mean(1, where=real).reshape(-1, *self.outputs)


def test_a_classifier_that_would_go_wrong_silently_is_refused():
    softmax_lab.register_model("mean", Mean, task="formal_language")
    Path("a.txt").write_text("".join(f"{number:b},1\n" for number in range(4, 64)))
    build("first", model="mean", data__source="a.txt")
    build("first", model="mean(mask=False)")  # Drawn strings are never padded.
    for overrides, message in [
        ({"model__mask": False, "data__source": "a.txt"}, "depend on their padding"),
        ({"model__outputs": (1,)}, "one logit for each string"),
        ({"dtype": "bfloat16"}, "dtype has no effect"),
        ({"remat": True}, "remat has no effect"),
        ({"attention__scaling": "log_n"}, "has no effect"),
        ({"model__name": "x"}, "Unknown argument"),
    ]:
        with pytest.raises(InputError, match=message):
            build("first", model="mean", **overrides)


def test_a_classifier_drops_out_in_training():
    softmax_lab.register_model("mean", Mean, task="formal_language")
    task = build("first", model="mean")

    def loss(key):
        return task.loss_and_grad((), task.init(KEY), (), task.batch((), KEY, 0), key)[0]

    assert len(set(jax.jit(jax.vmap(loss))(jax.random.split(KEY, 3)).tolist())) > 1


class Counter(nn.Module):
    """Writes `ODD` after every token whose id is odd, and keeps nothing."""

    max_positions: int = 4

    def empty_cache(self, batch_size, size):
        return ()

    @nn.compact
    def __call__(self, tokens, ids, real=None, cache=None):
        return self.param("gain", nn.initializers.ones, ()) * (ids % 2 - 0.5), cache


def test_a_user_s_scratchpad_model_is_scored():
    softmax_lab.register_model("counter", Counter, task="scratchpad")
    sizes = {"train_length": 1, "test_length": 1, "replicas": 1, "attention__scaling": "sqrt_d"}
    task = build("parity_scratchpad", model="counter", **sizes)
    found = task.evaluate({"gain": np.zeros(1, np.float32)}, False).scalars
    assert found["test/bits"] == pytest.approx(1)
    softmax_lab.register_model("dense", lambda: nn.Dense(1), task="scratchpad")
    with pytest.raises(InputError, match="needs max_positions, empty_cache"):
        build("parity_scratchpad", model="dense", **sizes)


class FirstWord(nn.Module):
    """Adds the first word of the source to each word of the target."""

    width: int = 8

    def setup(self):
        self.mix = nn.Dense(self.width)

    def __call__(self, source, sources, target, targets, train=False):
        same = targets.segments[:, :, None] == sources.segments[:, None]
        return self.mix(target + (same & (sources.positions[:, None] == 0)) @ source)

    def encode(self, source, layout):
        return source[:, :1]

    def empty_cache(self, batch_size, size):
        return ()

    def decode(self, target, memory, cache):
        return self.mix(target + memory), cache


def test_a_user_s_translation_model_is_trained_and_translates(capsys):
    softmax_lab.register_model("first_word", FirstWord, task="translation")
    for split in ("train", "valid", "test"):
        Path(f"{split}.en").write_text("one\ntwo\n" * 8)
        Path(f"{split}.de").write_text("eins\nzwei\n" * 8)
    overrides = {"model": "first_word", "data.source": ".", "steps": 60, "learning_rate": 0.1}
    overrides |= {"batch_size": 1, "beam_size": 1, "devices": 1}
    softmax_lab.train(softmax_lab.load_config("translation", overrides), "run")
    assert execute(parse(["generate", "--workdir=run", "--prompt=two\none"])) == 0
    assert capsys.readouterr().out == "zwei\neins\n"


@pytest.mark.parametrize(
    ("register", "arguments", "message"),
    [
        (softmax_lab.register_model, ("mean", 3), "must be a function"),
        (softmax_lab.register_task, ("a", dict, print), "subclass of softmax_lab.Settings"),
        (softmax_lab.register_task, ("a", type("S", (softmax_lab.Settings,), {}), print), "decor"),
        (softmax_lab.register_task, ("a", softmax_lab.Settings, lambda config: 0), "not config"),
    ],
)
def test_a_mistake_in_a_registration_is_named(register, arguments, message):
    with pytest.raises(InputError, match=message):
        register(*arguments)


@pytest.mark.parametrize(
    ("register", "name"),
    [
        (heads.register, "tree"),
        (attention.register_scaling, "log_n"),
        (attention.register_normalizer, "entmax"),
        (formal.register_language, "first"),
    ],
)
def test_a_users_variant_replaces_a_built_in_one_but_not_another_of_the_users(register, name):
    def own(scores, *, where=None):
        return attention.softmax(scores, where=where)

    def other(scores, *, where=None):
        return scores

    with pytest.warns(UserWarning, match=f"'{name}' replaces the built-in"):
        register(name, own)
    with pytest.raises(InputError, match="already registered"):
        register(name, other)
