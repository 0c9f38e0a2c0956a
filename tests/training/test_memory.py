"""A size that cannot fit is refused from its shapes, before anything of that size is made."""

import jax
import jax.numpy as jnp
import pytest

import softmax_lab
from softmax_lab.errors import InputError
from softmax_lab.tasks.config import read_settings
from softmax_lab.training import memory
from softmax_lab.training.loop import Loop
from softmax_lab.training.memory import DeviceMemory
from softmax_lab.training.plan import make_plan
from softmax_lab.training.run_folder import RunFolder
from tests import toy_task
from tests.toy_task import train

LANGUAGE = {"data.source": "zipf(vocab_size=9)", "model": "lstm(layers=1)", "head": "full"}


@pytest.mark.parametrize(
    ("name", "overrides", "message"),
    [
        (toy_task.__file__, {"data.rows": 2**20, "model.width": 2**26}, "state takes.*model=table"),
        (toy_task.__file__, {"model.width": 1e30}, r"model\.width=1e\+30 is too large"),
        (toy_task.__file__, {"batch_size": 1e30}, "batch_size must be below"),
        (toy_task.__file__, {"learning_rate": 1e300}, "too large for float32"),
        ("lm_quickstart", LANGUAGE | {"model.width": 1e8}, "width|dim"),
        ("lm_quickstart", LANGUAGE | {"model.width": 1e5}, r"state takes.*model\.width"),
        ("lm_quickstart", LANGUAGE | {"table_shards": 1e9}, "table_shards is at most"),
        (
            "first",
            {"batch_size": 1e9, "model": "feed_forward", "test_length": 10},
            "array of its step.*batch_size",
        ),
    ],
)
def test_a_size_past_a_limit_is_refused_before_it_is_made(tmp_path, name, overrides, message):
    largest = max((array.size for array in jax.live_arrays()), default=0)
    with pytest.raises(InputError, match=message) as refusal:  # It keeps the frames' arrays alive.
        softmax_lab.train(softmax_lab.load_config(name, overrides), tmp_path / "run")
    assert all(array.size <= max(largest, 10**6) for array in jax.live_arrays()), refusal
    assert not (tmp_path / "run").exists()


def test_sharded_tables_and_replicas_count_for_their_share_of_a_device(tmp_path):
    def plan(room, **overrides):
        config = toy_task.config(data__rows=10**6, optimizer="sgd", devices=0, **overrides)
        return make_plan(read_settings(config), RunFolder(tmp_path), room)

    plan(DeviceMemory(4, 7_000_000), table_shards=2)
    plan(DeviceMemory(4, 13_000_000), replicas=4)
    for room, overrides in [
        (DeviceMemory(4, 7_000_000), {}),
        (DeviceMemory(2, 13_000_000), {"replicas": 4}),
        (DeviceMemory(4, 13_000_000, is_host=True), {"table_shards": 2}),
    ]:
        with pytest.raises(MemoryError, match="its state"):
            plan(room, **overrides)


def test_on_a_cpu_the_compiler_decides_a_step_whose_arrays_fit_only_one_by_one():
    def step(x):
        a, b, c = (jnp.sort(jnp.sin(n * x * x.T)) for n in (1, 2, 3))  # 4 MB each.
        return jnp.sort(a * b.T + c)[0]

    traced = jax.jit(step).trace(jax.ShapeDtypeStruct((1000, 1), jnp.float32))
    memory.require_room_for_step(traced, 1, DeviceMemory(1, 25_000_000, is_host=True))
    with pytest.raises(MemoryError, match=r"^its step"):
        memory.require_room_for_step(traced, 1, DeviceMemory(1, 6_000_000, is_host=True))


@pytest.mark.parametrize(
    ("width", "error", "expected", "message"),
    [
        (1e30, TypeError, InputError, r"model\.width=1e\+30 is too large"),
        (3, OverflowError, InputError, "overflows 32 bits.*batch_size"),
        (3, TypeError, TypeError, "A fault"),
    ],
)
def test_a_librarys_error_is_blamed_on_a_size_only_if_one_is_huge(width, error, expected, message):
    settings = read_settings(toy_task.config(model__width=width, log_every=1e30))
    with pytest.raises(expected, match=message), memory.explaining_memory(settings):
        raise error("A fault")


def test_a_containers_limit_counts(tmp_path, monkeypatch):
    (tmp_path / "limit").write_text("1000\n")
    (tmp_path / "none").write_text("max\n")
    monkeypatch.setattr(memory, "_CONTAINER_LIMITS", [tmp_path / n for n in ("none", "limit", "x")])
    assert DeviceMemory.of(1, 0) == DeviceMemory(1, 1000, is_host=True)


def test_running_out_of_memory_in_a_step_names_the_keys(tmp_path, monkeypatch):
    monkeypatch.setattr(Loop, "_observe", lambda *_: jnp.zeros(2**48).block_until_ready())
    with pytest.raises(InputError, match=r"(?i)does not fit in memory.*out of memory.*batch_size"):
        train(tmp_path / "run")
