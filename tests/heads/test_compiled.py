"""What the compiler makes of the heads. Nothing large is run, and nothing is timed."""

import functools
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from softmax_lab import heads, optim
from softmax_lab.studies.head_timing import train_step
from tests.heads import cases
from tests.heads.cases import KEY

on_cpu = pytest.mark.skipif(jax.default_backend() != "cpu", reason="the bounds are for CPU tiles")


@functools.cache
def abstract(spec, size, dim):
    words = cases.spellings(size) if spec in ("cnn", "char_lstm") else None
    head = heads.make(spec, counts=1 / np.arange(1, size + 1), dim=dim, words=words)
    return head, jax.eval_shape(head.init, KEY)


def batch(tokens, dim):
    return jax.ShapeDtypeStruct((tokens, dim), jnp.float32), jax.ShapeDtypeStruct(
        (tokens,), jnp.int32
    )


def temporary(function, *arguments):
    return function.lower(*arguments).compile().memory_analysis().temp_size_in_bytes


def step_arguments(spec, size, tokens, dim):
    optimizer = optim.chain(optim.clip_by_global_norm(1.0), optim.lazy_adam(1e-3))
    head, params = abstract(spec, size, dim)
    carried = params, jax.eval_shape(optimizer.init, params), KEY
    return train_step(optimizer), head, carried, *batch(tokens, dim)


@on_cpu
def test_the_exact_loss_holds_a_bounded_share_of_the_logits():
    head, params = abstract("full", 100_000, 256)
    gradient = jax.jit(jax.grad(lambda p, head, *batch: head.loss(p, *batch)))
    few, many = (temporary(gradient, params, head, *batch(n, 256)) for n in (2048, 20480))
    assert few < 2048 * 100_000 * 4 / 3
    assert many < 2 * few


@on_cpu
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_no_option_breaks_a_budget_or_transposes_the_table(dtype):
    tokens, words, dim = 60, 2_000_000, 256
    (hidden, targets), kernel = batch(tokens, dim), jax.ShapeDtypeStruct((dim, words), jnp.float32)

    def loss(hidden, kernel, targets):
        options = {"layout": "dv", "soft_cap": 30.0, "vocab_size": words - 3, "max_memory": 1e8}
        return heads.token_stats(hidden.astype(dtype), kernel, targets, **options).entropy.sum()

    assert temporary(jax.jit(jax.grad(loss, (0, 1))), hidden, kernel, targets) < 1e8


@on_cpu
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize("budget", [20e6, 150e6, 600e6])
def test_the_loss_keeps_within_its_budget(dtype, budget):
    hidden, table = (jax.ShapeDtypeStruct((rows, 256), dtype) for rows in (2048, 100_000))
    loss = functools.partial(heads.linear_cross_entropy, max_memory=budget)
    assert temporary(jax.jit(jax.grad(loss, (0, 1))), hidden, table, batch(2048, 1)[1]) < budget


@on_cpu
def test_distillation_holds_neither_the_logits_nor_a_vector_for_each_listed_word():
    tokens, words, dim, k = 4096, 100_000, 256, 128
    (hidden, _), (table, _) = batch(tokens, dim), batch(words, dim)
    ids = jax.ShapeDtypeStruct((tokens, k), jnp.int32)
    top_k = jax.grad(lambda *x: heads.token_stats(*x).log_prob.sum(), (0, 1))
    assert temporary(jax.jit(top_k), hidden, table, ids) < tokens * k * dim * 4 / 4
    jsd = jax.jit(jax.grad(heads.linear_jsd, (0, 1)))
    assert temporary(jsd, hidden, table, hidden, table) < tokens * words * 4 / 4


@on_cpu
@pytest.mark.parametrize("mapped", [jax.vmap, lambda f: functools.partial(jax.lax.map, f)])
def test_a_mapped_loss_keeps_no_gradient_of_the_table_for_each_row(mapped):
    rows = jax.ShapeDtypeStruct((16, 512, 2048), jnp.float32), jax.ShapeDtypeStruct((16, 512), "i")

    def with_optax(hidden, table, targets):
        return optax.softmax_cross_entropy_with_integer_labels(hidden @ table.T, targets).mean()

    def memory(loss):
        def total(table, *rows):
            return mapped(lambda row: loss(row[0], table, row[1]))(rows).sum()

        return temporary(jax.jit(jax.grad(total, (0, 1))), batch(128_256, 2048)[0], *rows)

    assert memory(heads.linear_cross_entropy) <= memory(with_optax)


def test_the_loops_follow_the_platform_that_is_compiled_for():
    (hidden, targets), table = batch(8192, 128), jax.ShapeDtypeStruct((256_000, 128), jnp.bfloat16)
    traced = jax.jit(jax.grad(heads.linear_cross_entropy, 1)).trace(hidden, table, targets)
    for_cpu, for_gpu = (traced.lower(lowering_platforms=(p,)).as_text() for p in ("cpu", "cuda"))
    cpu_chunk, gpu_tile = "<2048x256xf32>", "<2048x256000xf32>"
    assert cpu_chunk in for_cpu and cpu_chunk not in for_gpu
    assert gpu_tile in for_gpu and gpu_tile not in for_cpu


@pytest.mark.parametrize(
    "name", ["sampled", "target_sampling", "nce", "negative_sampling", "blackout", "tree"]
)
@pytest.mark.thinned(2)
def test_a_sparse_step_copies_no_table(name):
    small, large = (temporary(*step_arguments(name, size, 64, 64)) for size in (10**4, 10**6))
    assert large < (2.5 if name == "tree" else 1.3) * small  # A tree's paths grow as log V.
    assert large < 4 * 10**6  # Not even the bias.


@pytest.mark.parametrize("name", ["full", "adaptive", "class_based", "tree", "differentiated"])
@pytest.mark.thinned(2)
def test_top_k_and_sample_stream_over_the_vocabulary(name):
    head, params = abstract(name, 10**6, 64)

    def both(head, params, hidden):
        return head.top_k(params, hidden, 10), head.sample(params, hidden, KEY)

    assert temporary(jax.jit(both), head, params, batch(1024, 64)[0]) < 1024 * 10**6 * 4 / 40


@pytest.mark.parametrize("name", cases.BUILT_IN)
@pytest.mark.thinned(2)
def test_a_step_lowers_for_gpus_and_tpus_with_no_table_baked_in(name):
    size = 20_011 if name in ("cnn", "char_lstm") else 200_003
    step, head, *rest = step_arguments(name, size, 8200, 64)
    exported = jax.export.export(step, platforms=["cuda", "tpu"])(head, *rest)
    assert len(exported.mlir_module_serialized) < 400_000


def test_importing_the_heads_loads_no_heavy_library():
    code = "import sys, softmax_lab.heads; print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    )
    assert "softmax_lab.heads" in loaded.stdout.split()
    assert not {"flax", "orbax", "tensorboard", "matplotlib"} & set(loaded.stdout.split())
