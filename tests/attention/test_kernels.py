"""The blocked kernels against the oracles, with blocks so small that short inputs need many."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from softmax_lab import attention
from softmax_lab.attention import strips, threshold
from softmax_lab.attention.kernels import blocks, cudnn
from softmax_lab.errors import InputError
from tests.attention import oracles

LENGTH = 19
RANDOM = np.random.default_rng(4)
Q, COTANGENT = RANDOM.standard_normal((2, 2, LENGTH, 4, 4), np.float32)
K, V = RANDOM.standard_normal((2, 2, LENGTH, 2, 4), np.float32)
BIAS = RANDOM.standard_normal((1, 4, LENGTH, LENGTH), np.float32)
BIAS[..., 8:, :4] = BIAS[:, 1, 5] = -np.inf
MASK = (RANDOM.random((2, 1, LENGTH, LENGTH)) < 0.8) & (np.arange(LENGTH) < 16)
SINK = "sink(logit=0.5)"
SLOPES = np.float32([0.5, 0.1, 0, 0])
PACKED = np.array([[0] * 6 + [1] * 9 + [2] * 4, [5, 3] * 4 + [1] * 11])

close = functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=2e-5)


@pytest.fixture
def small_blocks(monkeypatch):
    """Returns a switch to the form that an accelerator runs."""
    monkeypatch.setattr(strips, "STRIP", 3)
    monkeypatch.setattr(strips, "STAGES", 2)
    monkeypatch.setattr(strips, "MAX_WHOLE_SCORES", 0)
    sizes = {"CPU_SIDE": 4, "MIN_CPU_SIDE": 2, "ACCELERATOR_SCORES": 1, "MIN_ACCELERATOR_SIDE": 4}
    for name, size in (sizes | {"VECTOR": 1}).items():
        monkeypatch.setattr(blocks, name, size)

    def as_on_an_accelerator():
        monkeypatch.setattr(threshold, "find", threshold.in_fixed_steps)
        monkeypatch.setattr(
            blocks, "for_cpu", lambda shape, _, seen: blocks.for_accelerator(shape, seen)
        )

    return as_on_an_accelerator


def check(options, queries=slice(None), keys=slice(None), dtype=np.float32, atol=2e-5):
    """Compares the output, and each input's gradient, with the oracle's. Arrays are traced."""
    inputs = {"q": Q[:, queries], "k": K[:, keys], "v": V[:, keys]}
    inputs = {name: x.astype(dtype) for name, x in inputs.items()}
    inputs |= {name: options[name] for name in ("bias", "alibi_slopes") if name in options}
    options = {name: x for name, x in options.items() if name not in inputs}
    traced = {name: x for name, x in options.items() if isinstance(x, np.ndarray)}
    cotangent = COTANGENT[:, queries].astype(dtype)

    @jax.jit
    def run(inputs, traced):
        output, pullback = jax.vjp(lambda x: attention.attend(**x, **options | traced), inputs)
        return output, pullback(cotangent)[0]

    options_of_oracle = {name: x for name, x in options.items() if name != "implementation"}
    oracle = functools.partial(oracles.attend, **options_of_oracle)
    unseen = ~oracles.weights(
        inputs["q"], inputs["k"], **options_of_oracle | {"scaling": "mup", "normalizer": "softmax"}
    ).any((1, 2))[..., None, None]
    junk = {name: np.where(unseen, np.nan, inputs[name]).astype(dtype) for name in "kv"}
    output, gradients = jax.tree.map(np.float64, run(inputs | junk, traced))
    close(output, oracle(**inputs), atol=atol)
    for name, gradient in gradients.items():
        direction = np.random.default_rng(0).standard_normal(gradient.shape)
        expected = np.vdot(oracles.slope(oracle, inputs, {name: direction}), np.float64(cotangent))
        close(np.vdot(gradient, direction), expected, atol=20 * atol, err_msg=name)


WINDOW = {"causal": True, "window": (4, None), "alibi_slopes": SLOPES, "scaling": "log_n"}
DENSE = {"mask": MASK, "bias": BIAS, "scaling": "cosine(gain=2, log_n=True, exponent=0.25)"}
RAGGED = {"key_lengths": np.array([13, 0]), "causal": True, "scaling": "ssmax(s=0.7)"}
SEGMENTS = {"segment_ids": PACKED, "window": (9, 2), "scaling": "log_n"}
CACHE = {"causal": True, "window": (3, 0), "query_offset": np.array(6), "scaling": "log_n"}


@pytest.mark.parametrize(
    ("normalizer", "options", "queries", "on_accelerator"),
    [
        ("softmax", WINDOW | {"bias": BIAS[:, :1], "window": (2, 0)}, LENGTH, False),
        ("softmax", SEGMENTS, LENGTH, False),
        ("softmax", CACHE | {"query_offset": np.array([6, -2])}, 7, False),
        ("softmax", SEGMENTS | RAGGED, LENGTH, True),
        ("sink(logit=0.5)", DENSE, LENGTH, False),
        ("soft_cap(cap=2)", WINDOW | {"bias": BIAS[:, :1, -1:]}, 10, True),
        ("entmax", RAGGED, LENGTH, True),
        ("sparsemax", WINDOW | {"window": (2, 1), "causal": False}, LENGTH, False),
        ("sigmoid", DENSE | {"causal": True}, LENGTH, False),
        ("softpick", SEGMENTS, LENGTH, False),
        ("stick_breaking", RAGGED | {"segment_ids": PACKED}, LENGTH, False),
        ("adaptive_temperature", CACHE, 1, False),
    ],
)
@pytest.mark.thinned(2)
def test_blocks_change_neither_values_nor_gradients(
    normalizer, options, queries, on_accelerator, small_blocks
):
    if on_accelerator:
        small_blocks()
    check({"normalizer": normalizer, **options}, slice(queries))


def test_only_blocks_that_hold_a_visible_pair_are_visited(small_blocks):
    options = {"causal": True, "segment_ids": PACKED[:1, :16], "key_lengths": np.array([11])}
    visibility = attention.visibility.from_options((1, 1, 16, 16), **options)
    shape = blocks.BlockShape(1, 1, 16, 16)

    def visits(reads_data):
        def visit(counts, start):
            return counts.at[start.queries // 4, start.keys // 4].add(1)

        schedule = blocks.Schedule(blocks.BlockShape(1, 1, 4, 4), reads_data)
        return jax.jit(lambda: blocks.loop(visit, jnp.zeros((4, 4)), schedule, shape, visibility))()

    visible = oracles.pairs(shape, **options)[0]
    close(visits(reads_data=True), visible.reshape(4, 4, 4, 4).any((1, 3)))
    close(visits(reads_data=False), np.tri(4))


@pytest.mark.parametrize("blocked", [False, True])
def test_bfloat16_gradients_of_confident_rows_keep_their_digits(blocked, request):
    """Row i prefers key 0 by a gap that grows with i. The scale, 1/√3, is no power of two."""
    if blocked:
        request.getfixturevalue("small_blocks")
    gaps = np.array([1, 4, 7, 10, 14, 20, 40])
    q = (gaps[:, None] * [1, 0, 0] * 3**0.5).astype(jnp.bfloat16).reshape(1, -1, 1, 3)
    k = np.array([[1, 0, 0], [0, 1, 0], [0, 0, 1]], jnp.bfloat16).reshape(1, 3, 1, 3)
    v = V[:1, :3, :1].astype(jnp.bfloat16)
    dq = jax.jit(jax.grad(lambda q: attention.attend(q, k, v).astype(jnp.float32).sum()))(q)
    p, d_weights = oracles.weights(q, k)[0, 0], np.float64(v).sum(-1).ravel()
    expected = p * (p @ (d_weights - d_weights[:, None])) / 3**0.5
    error = abs(np.float64(dq)[0, :, 0] - expected) / abs(expected).max(1, keepdims=True)
    # The top key's term is a difference that float32 cannot resolve beyond a gap of about 12.
    assert error[:, 1:].max() < 0.02 and error[:4].max() < 0.02 and error.max() <= 1


def test_forward_mode_second_derivatives_and_vmap_pass_through_the_fast_passes(small_blocks):
    inputs = {"q": Q[:1, :6], "k": K[:1, :6], "v": V[:1, :6], "logit": np.float32(0.5)}
    first, second = (
        {name: np.float32(random.standard_normal(np.shape(x))) for name, x in inputs.items()}
        for random in map(np.random.default_rng, (0, 1))
    )

    def loss(x, length):
        sink = functools.partial(attention.sink, logit=x["logit"])
        output = attention.attend(x["q"], x["k"], x["v"], normalizer=sink, key_lengths=length)
        return jnp.vdot(output, COTANGENT[:1, :6])

    def along(function, direction):
        return lambda x: sum(
            map(jnp.vdot, *map(jax.tree.leaves, (jax.grad(function)(x), direction)))
        )

    @jax.jit
    @jax.vmap
    def derivatives(length):
        function = functools.partial(loss, length=length)
        forward = jax.jvp(function, (inputs,), (first,))[1]
        slope = along(function, first)
        return forward, slope(inputs), along(slope, second)(inputs)

    def oracle(logit, **x):
        def sink(z):
            return np.exp(z) / (np.exp(logit) + np.exp(z).sum())

        return np.array(
            [
                np.vdot(oracles.attend(**x, normalizer=sink, key_lengths=n), COTANGENT[:1, :6])
                for n in (6, 3)
            ]
        )

    forward, reverse, curvature = derivatives(np.array([6, 3]))
    close([forward, reverse], [oracles.slope(oracle, inputs, first)] * 2)
    expected = oracles.slope(
        lambda **x: oracles.slope(oracle, x, first, 1e-4), inputs, second, 1e-4
    )
    close(curvature, expected, rtol=1e-3)


@pytest.mark.parametrize(
    ("kind", "normalizer"),
    [(AxisType.Explicit, "sink"), (AxisType.Auto, "sink"), (AxisType.Explicit, "entmax")],
)
def test_a_mesh_splits_the_batch_and_the_heads_and_gathers_nothing(kind, normalizer, small_blocks):
    mesh = jax.make_mesh((2, 2), ("data", "model"), (kind,) * 2)
    split = NamedSharding(mesh, PartitionSpec("data", None, "model", None))
    options = {"causal": True, "key_lengths": np.array([19, 7]), "alibi_slopes": SLOPES}

    def loss(q, k, v, s):
        scaling = functools.partial(attention.ssmax, s=s)
        variant = (
            functools.partial(attention.sink, logit=s - 0.2) if normalizer == "sink" else "entmax"
        )
        output = attention.attend(q, k, v, scaling=scaling, normalizer=variant, **options)
        return jnp.sum(output * COTANGENT), output

    inputs = (*jax.device_put((Q, K, V), split), np.full(4, 0.7, np.float32))
    with jax.set_mesh(mesh):
        program = jax.jit(jax.grad(loss, (1, 3), has_aux=True)).lower(*inputs).compile()
        (dk, _), output = program(*inputs)
    called = "sink(logit=0.5)" if normalizer == "sink" else normalizer
    oracle = functools.partial(oracles.attend, scaling="ssmax(s=0.7)", normalizer=called, **options)
    close(output, oracle(Q, K, V))
    slope = oracles.slope(oracle, {"q": Q, "k": K, "v": V}, {"k": V})
    close(np.vdot(dk, V), np.vdot(slope, COTANGENT), atol=4e-4)
    assert output.sharding.is_equivalent_to(split, 4)
    assert "all-to-all" not in program.as_text()
    gathered = [line for line in program.as_text().splitlines() if " all-gather(" in line]
    assert all("f32[4]" in line for line in gathered), gathered


def test_inside_shard_map_keys_may_be_shared(small_blocks):
    mesh, heads = jax.make_mesh((2,), ("model",)), PartitionSpec(None, None, "model")
    attend = jax.shard_map(
        functools.partial(attention.attend, causal=True),
        mesh=mesh,
        in_specs=(heads, PartitionSpec(), PartitionSpec()),
        out_specs=heads,
    )
    q, k, v = jax.device_put(Q, NamedSharding(mesh, heads)), K[:, :, :1], V[:, :, :1]
    with jax.set_mesh(mesh):
        dk = jax.jit(jax.grad(lambda k, q: jnp.sum(attend(q, k, v) * COTANGENT)))(k, q)
    slope = oracles.slope(oracles.attend, {"q": Q, "k": k, "v": v, "causal": True}, {"k": v})
    close(np.vdot(dk, v), np.vdot(slope, COTANGENT), atol=4e-4)


@pytest.mark.parametrize("options", [WINDOW, {"normalizer": "entmax", "causal": True}])
def test_an_export_serves_every_length(options, small_blocks):
    def attend(q, k, v, ids):
        return attention.attend(q, k, v, segment_ids=ids, **options)

    specs = jax.export.symbolic_args_specs((Q, K, V, np.int32(PACKED)), "b, n, ...")
    exported = jax.export.export(jax.jit(attend))(*specs)
    for length in (2, LENGTH):
        *inputs, ids = (x[:, :length] for x in (Q, K, V, np.int32(PACKED)))
        close(exported.call(*inputs, ids), oracles.attend(*inputs, segment_ids=ids, **options))


@pytest.mark.parametrize(
    ("normalizer", "window"), [("softmax", None), ("sigmoid", None), ("sigmoid", (255, 0))]
)
def test_memory_grows_with_the_length_not_its_square(normalizer, window):
    def loss(x, ids):
        options = {"normalizer": normalizer, "window": window, "segment_ids": ids}
        return attention.attend(x, x, x, scaling="log_n", **options).sum()

    length = 20_000
    x = jax.ShapeDtypeStruct((1, length, 1, 8), jnp.float32)
    lowered = jax.jit(jax.grad(loss)).lower(x, np.zeros((1, length), np.int32))
    memory = lowered.compile().memory_analysis().temp_size_in_bytes
    assert memory < length * (1000 if window else 4000)  # A byte for each pair would be 20,000.


@pytest.fixture
def cudnn_calls(monkeypatch):
    """Stands in for cuDNN, with its limits, and with NaN wherever it leaves a result undefined."""
    calls = []

    def kernel(q, k, v, **options):
        calls.append(options)
        assert q.shape[1] % 2 == k.shape[1] % 2 == q.shape[3] % 8 == 0
        assert options["is_causal"] or "local_window_size" not in options
        output = jax.nn.dot_product_attention(*map(jnp.float32, (q, k, v)), scale=1.0, **options)
        ends = options.get("query_seq_lengths", jnp.array([q.shape[1]]))
        real = jnp.arange(q.shape[1])[:, None, None] < ends[:, None, None, None]
        return jnp.where(real, output, jnp.nan).astype(q.dtype)

    monkeypatch.setattr(cudnn, "kernel", kernel)
    monkeypatch.setattr(cudnn, "_refusal", lambda _: None)
    monkeypatch.setattr(cudnn, "attend", cudnn.attend.__wrapped__)
    return calls


@pytest.mark.parametrize(
    ("options", "queries", "keys", "has_lengths"),
    [
        ({"causal": True, "scaling": "log_n"}, 7, LENGTH, False),
        ({"causal": True}, LENGTH, 7, False),
        ({"window": (3, 0), "key_lengths": np.array([9, 0]), "scaling": "log_n"}, 19, 19, True),
        ({"causal": True, "query_offset": np.array([4, 11])}, 1, LENGTH, True),
        ({}, 6, LENGTH, True),
        ({"causal": True, "segment_ids": PACKED, "alibi_slopes": SLOPES}, LENGTH, LENGTH, False),
        ({"segment_ids": (PACKED[:, :7] + 1, PACKED)}, 7, LENGTH, True),
        ({"normalizer": SINK, "segment_ids": PACKED} | RAGGED, LENGTH, LENGTH, True),
        ({"normalizer": SINK, "causal": True, "alibi_slopes": SLOPES}, 7, LENGTH, False),
    ],
)
def test_cudnn_is_given_a_padded_call_that_means_the_same(
    options, queries, keys, has_lengths, cudnn_calls
):
    options = options | {"implementation": "cudnn"}
    check(options, slice(queries), slice(keys), jnp.bfloat16, atol=0.03)
    assert ("key_value_seq_lengths" in cudnn_calls[0]) == has_lengths


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_cudnn_on_a_mesh_gives_the_gradients_of_one_device(kind, cudnn_calls):
    def loss(q, k, v, implementation):
        options = {"causal": True, "key_lengths": np.array([9, 4]), "segment_ids": PACKED}
        output = attention.attend(q, k, v, implementation=implementation, **options)
        return jnp.sin(output.astype(jnp.float32)).sum()

    gradients = jax.jit(jax.grad(loss, (0, 1, 2)), static_argnums=3)
    q, k, v = (x.astype(jnp.bfloat16) for x in (Q, K[:, :, :1], V[:, :, :1]))
    expected = gradients(q, k, v, "xla")
    mesh = jax.make_mesh((2, 2), ("data", "model"), (kind,) * 2)
    with jax.set_mesh(mesh):
        q = jax.device_put(q, PartitionSpec("data", None, "model"))
        found = gradients(q, *jax.device_put((k, v), PartitionSpec("data")), "cudnn")
    assert cudnn_calls
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(np.float32(ours), np.float32(theirs), atol=0.03, rtol=0.03)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"normalizer": "sigmoid"}, "no normalizer but softmax"),
        ({"q": Q}, "not float32"),
        ({"mask": MASK}, "no mask"),
        ({"bias": BIAS}, "no bias"),
        ({"mask_mod": lambda b, h, i, j: i > j}, "no score_mod"),
        ({"alibi_slopes": SLOPES}, "must be causal"),
        ({"window": (2, 2)}, "must be causal"),
        (CACHE, "Python int"),
    ],
)
def test_cudnn_is_never_taken_where_it_would_drop_an_option(options, reason, cudnn_calls):
    arguments = {name: x.astype(jnp.bfloat16) for name, x in zip("qkv", (Q, K, V), strict=True)}
    attend = functools.partial(attention.attend, **arguments | options)
    with pytest.raises(InputError, match=reason):
        jax.eval_shape(functools.partial(attend, implementation="cudnn"))
    jax.eval_shape(attend)
    assert not cudnn_calls


def test_cudnn_keeps_alibis_digits_far_along_and_gives_a_sink_its_gradient(cudnn_calls):
    q, k, v = RANDOM.standard_normal((3, 1, 600, 2, 8)).astype(jnp.bfloat16)

    @functools.partial(jax.jit, static_argnums=1)
    @functools.partial(jax.grad, has_aux=True)
    def run(logit, implementation):
        options = {"alibi_slopes": [2**-0.5, 0.011], "implementation": implementation}
        sink = functools.partial(attention.sink, logit=logit)
        output = jnp.float32(attention.attend(q, k, v, causal=True, normalizer=sink, **options))
        return (output**2).sum(), output

    (d_ours, ours), (d_theirs, theirs) = (run(np.float32([1.3, 4]), by) for by in ("cudnn", "xla"))
    np.testing.assert_allclose(ours, theirs, atol=0.02)
    np.testing.assert_allclose(d_ours, d_theirs, rtol=0.02)


TABLE, SUMS = RANDOM.standard_normal((4, 7), np.float32), RANDOM.random((2, LENGTH), np.float32)


def score_mod(xp, table, sums):
    """It is NaN where causality hides the key."""
    return lambda z, b, h, i, j: (
        z * xp.sqrt(1.0 + i - j) / 2 + table[h, xp.clip(i - j, 0, 6)] + sums[b, i] - sums[b, j]
    )


def mask_mod(b, h, i, j):
    return (j % 3 != h) & (i != 15 + b)


@pytest.mark.parametrize(
    ("normalizer", "options", "queries", "on_accelerator"),
    [
        ("softmax", WINDOW | {"window": (2, 0), "bias": BIAS}, LENGTH, False),
        ("soft_cap(cap=2)", RAGGED | {"segment_ids": PACKED}, LENGTH, True),
        (SINK, {"causal": True, "scaling": "log_n"}, 7, False),
        ("entmax", WINDOW | {"window": (2, 0)}, LENGTH, False),
        ("softmax", WINDOW, 1, False),
    ],
)
def test_score_mod_mask_mod_and_the_log_sum_exp_match_float64(
    normalizer, options, queries, on_accelerator, small_blocks
):
    if on_accelerator:
        small_blocks()
    options, with_lse = options | {"normalizer": normalizer}, normalizer != "entmax"
    inputs = {"q": Q[:, -queries:], "k": K, "v": V, "table": TABLE, "sums": SUMS}
    b, h, i, j = np.ogrid[:2, :4, LENGTH - queries : LENGTH, :LENGTH]

    def ours(q, k, v, table, sums):
        mods = {"score_mod": score_mod(jnp, table, sums), "mask_mod": mask_mod}
        found = attention.attend(q, k, v, **options, **mods, return_lse=with_lse)
        return (
            jnp.concat([found[0], jnp.logaddexp(found[1], 0)[..., None]], axis=3)
            if with_lse
            else found
        )

    def exact(q, k, v, table, sums):
        own = options | {"score_mod": score_mod(np, table, sums), "mask": mask_mod(b, h, i, j)}
        capped = (lambda z: 2 * np.tanh(z / 2)) if "cap" in normalizer else (lambda z: z)
        total = oracles.weights(q, k, **own | {"normalizer": lambda z: np.exp(capped(z))}).sum(3)
        lse = np.log1p(total + np.exp(0.5) * (normalizer == SINK)).swapaxes(1, 2)[..., None]
        return np.concatenate([oracles.attend(q, k, v, **own), *[lse] * with_lse], 3)

    expected = exact(**inputs)
    cotangent = np.random.default_rng(1).standard_normal(expected.shape, np.float32)

    @jax.jit
    def run(inputs):
        output, pullback = jax.vjp(lambda x: ours(**x), inputs)
        return output, pullback(cotangent)[0]

    output, gradients = run(inputs)
    close(output, expected)
    for name, gradient in gradients.items():
        direction = np.random.default_rng(0).standard_normal(gradient.shape)
        slope = np.vdot(oracles.slope(exact, inputs, {name: direction}), cotangent)
        close(np.vdot(gradient, direction), slope, atol=1e-3, err_msg=name)


@pytest.mark.parametrize(
    ("normalizer", "keys", "in_blocks"),
    [("softmax", LENGTH, True), ("entmax", LENGTH, True), ("softmax", 5, False)],
)
def test_a_function_of_the_distance_matches_the_same_function_of_each_pair(
    normalizer, keys, in_blocks, request
):
    if in_blocks:
        request.getfixturevalue("small_blocks")

    def gradients(distance):
        def loss(q, k, table):
            # `jnp.take` gives NaN past the table's end, which only hidden keys may reach.
            def relative(z, b, h, i, j):
                return z * jnp.take(table[h], distance(i, j)) + jax.nn.softplus(0.1 * (j - i))

            options = {"window": (6, 0), "query_offset": jnp.array([0, 1])}
            options |= {"score_mod": relative, "normalizer": normalizer}
            return jnp.sin(attention.attend(q, k, V[:, :keys], **options)).sum()

        return jax.jit(jax.value_and_grad(loss, (0, 1, 2)))(Q, K[:, :keys], TABLE)

    expected = gradients(lambda i, j: -j + i)
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(expected))
    jax.tree.map(close, gradients(lambda i, j: i - j), expected)


@pytest.mark.parametrize("own_normalizer", [False, True])
def test_a_kernels_padded_queries_spoil_no_learnt_value(own_normalizer, small_blocks):
    def loss(learnt, attend):
        def gained(scores, where):
            return learnt[1] * jax.nn.softmax(jnp.where(where, scores, -jnp.inf))

        def up_to_the_length(z, b, h, i, j):
            return z + learnt[0] * jnp.log(LENGTH - (i - j))

        normalizer = gained if own_normalizer else "softmax"
        return jnp.sin(attend(score_mod=up_to_the_length, normalizer=normalizer)).sum()

    def dense(**options):
        return jnp.einsum("bhqk,bkhd->bqhd", attention.weights(Q, K, **options), V.repeat(2, 2))

    found, expected = (
        jax.jit(jax.grad(loss), static_argnums=1)(jnp.ones(2), attend)
        for attend in (functools.partial(attention.attend, Q, K, V), dense)
    )
    assert np.isfinite(found).all()
    close(found, expected, atol=1e-4)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_score_mod_and_its_gradient_work_on_a_mesh(kind, small_blocks):
    @jax.jit
    @jax.grad
    def gradient(table, q, k, v):
        def bias(z, b, h, i, j):
            return z + table[h, jnp.clip(i - j, 0, 6)]

        output, lse = attention.attend(q, k, v, score_mod=bias, causal=True, return_lse=True)
        return jnp.sin(output).sum() + lse.sum()

    expected = gradient(TABLE, Q, K, V)
    with jax.set_mesh(jax.make_mesh((2, 2), ("data", "model"), (kind,) * 2)):
        arrays = jax.device_put((Q, K, V), PartitionSpec("data", None, "model"))
        close(gradient(jax.device_put(TABLE, PartitionSpec()), *arrays), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"score_mod": lambda z, b, h, i, j: z + TABLE[h, 0]}, "Index JAX arrays"),
        ({"score_mod": lambda z, b, h, i, j: z + TABLE[0]}, "for one score"),
        ({"mask_mod": lambda b, h, i, j: i - j}, "must return a boolean"),
        ({"normalizer": "entmax", "return_lse": True}, "return_lse needs"),
        ({"normalizer": "stick_breaking"}, "needs causality"),
    ],
)
def test_a_mistake_in_a_hook_is_named(options, message):
    with pytest.raises(InputError, match=message):
        jax.eval_shape(lambda: attention.attend(Q, K, V, **options))
