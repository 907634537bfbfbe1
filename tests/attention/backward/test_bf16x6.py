"""The float32 backward pass on tensor cores, against float64 and the plain kernel. Most tests share a head size."""

import numpy as np
import pytest

import numbakern as nk
from numbakern.base import options
from numbakern.base.hardware import A100, H100, RTX_4090, T4
from numbakern.call.explain import program_of
from tests.attention.backward.oracle import backward, check
from tests.attention.oracle import forcing, inputs
from tests.support.checks import hardware, random, wide
from tests.support.compiling import float64_arithmetic

KERNEL = "bf16x6_mma"
attention = nk.scaled_dot_product_attention
exhaustive = pytest.mark.exhaustive


def floats(rng, *shape, head_dim=32, head_dim_v=None):
    return inputs(rng, *shape, head_dim, head_dim_v, np.float32)


def run(kernel, call):
    with forcing(kernel):
        return [nk.asnumpy(x) for x in call()]


def assert_not_redone(got, plain):
    """The plain kernel would pass every check of accuracy, but it rounds differently."""
    for ours, theirs in zip(got, plain, strict=True):
        assert (ours != theirs)[theirs != 0].mean() > 0.3


def check_fast(*arrays, **settings):
    got = check(KERNEL, *arrays, **settings)
    assert_not_redone(got, run("tiled", backward(*arrays, **settings)))
    return got


def errors(kernel, q, k, v, dy, **settings):
    """The RMS error of each gradient, with both passes on that kernel."""
    with nk.options(backend="numpy"):
        want = nk.vjp(attention, wide(q), wide(k), wide(v))[1](wide(dy))
    with forcing(kernel):
        got = nk.vjp(attention, q, k, v, **settings)[1](dy)
    return np.array([np.linalg.norm(got[name] - want[name]) / np.linalg.norm(want[name]) for name in "qkv"])


@pytest.mark.parametrize(
    ("shape", "settings"),
    [
        ((1, 2, 2, 130, 140), {}),
        ((2, 3, 1, 70, 70), {"causal": True}),
        ((3, 2, 1, 40, 150), {"causal": True, "q_lengths": [40, 0, 17], "kv_lengths": [0, 150, 131]}),
        ((1, 1, 1, 150, 200), {"window": (37, 11), "scale": -0.3}),
        ((1, 1, 1, 9, 1100), {}),
        pytest.param((4, 2, 1, 600, 130), {"q_lengths": [600, 1, 1, 1]}, marks=exhaustive),
    ],
)
def test_ragged_shapes(backend, rng, shape, settings):
    """The last two are long enough for each sweep to add a second segment to its gradients."""
    d_lse = random(rng, (shape[0], shape[1], shape[3]), np.float32)
    check_fast(*floats(rng, *shape, head_dim=29, head_dim_v=18), d_lse=d_lse, **settings)


@exhaustive
@pytest.mark.parametrize("dtype", [bool, np.float32])
def test_a_cap_and_a_mask(backend, rng, dtype):
    mask = rng.random((2, 1, 70, 90)) < 0.5 if dtype is bool else random(rng, (2, 1, 70, 90), dtype)
    mask[0, 0, 3] = False if dtype is bool else -np.inf
    dq, _, _ = check_fast(*floats(rng, 2, 2, 1, 70, 90, head_dim_v=64), mask=mask, softcap=2.5, kv_lengths=[89, 90])
    assert not dq[0, :, 3].any()


@exhaustive
def test_packed_sequences(backend, rng):
    starts = [0, 0, 3, 3, 140, 141, 200], [0, 5, 9, 9, 160, 300, 300]
    q, k, v = (x[0].swapaxes(0, 1).copy() for x in floats(rng, 1, 2, 1, 205, 310))
    k[:5] = v[:5] = k[300:] = v[300:] = q[200:] = np.nan
    got = check_fast(q, k, v, *starts, causal=True)
    k[160:] = v[160:] = q[140:] = np.nan  # a neighbour's NaN must stay its own
    for before, after in zip(got, run(KERNEL, backward(q, k, v, *starts, causal=True)), strict=True):
        assert before[:140].tobytes() == after[:140].tobytes()


@exhaustive
@pytest.mark.targets("sm_80", "sm_90")
@pytest.mark.parametrize(("head_dim", "head_dim_v"), [(64, 64), (128, 128), (80, 40)])
def test_every_candidate(backend, rng, head_dim, head_dim_v):
    arrays = floats(rng, 1, 2, 1, 100, 150, head_dim=head_dim, head_dim_v=head_dim_v)
    with forcing(KERNEL):
        choice = program_of(backward(*arrays), (), {}).choices[0]
    for config in choice.kernel.candidates(choice.problem, hardware()):
        with options.override(config=config):
            check(KERNEL, *arrays, causal=True)


def test_nan_in_the_padding_changes_no_bit(backend, rng):
    (q, k, v), dy, results = floats(rng, 2, 2, 1, 5, 60), random(rng, (2, 2, 5, 32), np.float32), []
    for padding in (0, np.nan):
        q[1, :, 2:] = dy[1, :, 2:] = k[0, :, 13:] = v[0, :, 13:] = padding
        results.append([x.tobytes() for x in check(KERNEL, q, k, v, dy=dy, q_lengths=[5, 2], kv_lengths=[13, 60])])
    assert results[0] == results[1]


@pytest.mark.parametrize("value", [np.nan, np.inf, -3.4e38, 1e32])
@pytest.mark.parametrize("operand", range(4))
def test_extreme_values_send_their_own_head_to_the_plain_kernel(backend, rng, operand, value):
    arrays = [*floats(rng, 1, 4, 2, 20, 40), random(rng, (1, 4, 20, 32), np.float32)]
    arrays[operand][0, -1, 5, 3] = value
    with np.errstate(all="ignore"):
        call = backward(*arrays[:3], dy=arrays[3])
    got, plain = ([np.split(x, 2, axis=1) for x in run(kernel, call)] for kernel in (KERNEL, "tiled"))
    assert_not_redone([x[0] for x in got], [x[0] for x in plain])
    for ours, theirs in zip(got, plain, strict=True):
        np.testing.assert_array_equal(ours[1], theirs[1])


def test_huge_scores_go_to_the_plain_kernel(backend, rng):
    q, k, v = floats(rng, 1, 1, 1, 20, 40)
    call = backward(3000 * q, 3000 * k, v)
    for ours, theirs in zip(run(KERNEL, call), run("tiled", call), strict=True):
        np.testing.assert_array_equal(ours, theirs)


KINDS = {
    "normal": lambda q, k, v, dy: (q, k, v, dy),
    "peaked": lambda q, k, v, dy: (4 * q, 4 * k, v, dy),
    "positive": lambda *arrays: map(abs, arrays),
    "lognormal": lambda q, k, v, dy: (q, k, np.exp(2 * v), np.exp(2 * dy)),
    "tiny queries": lambda q, k, v, dy: (q * 2.0**-60, k * 2.0**60, v, dy),
    "tiny values": lambda q, k, v, dy: (q, k, v * 2.0**-120, dy * 2.0**60),
    "subnormal cotangents": lambda q, k, v, dy: (q, k, v, dy * 2.0**-130),
}


def data(rng, kind, *shape, head_dim):
    q, k, v = floats(rng, *shape, head_dim=head_dim)
    return tuple(KINDS[kind](q, k, v, random(rng, q.shape, np.float32)))


def assert_as_accurate_as_the_plain_kernel(rng, kind, *shape, head_dim=32):
    arrays = data(rng, kind, *shape, head_dim=head_dim)
    ours, plain = errors(KERNEL, *arrays), errors("tiled", *arrays)
    # Where terms have one sign, both errors can be under one unit, and the tensor cores' truncation then shows.
    assert (ours <= np.maximum(plain, np.finfo(np.float32).eps)).all(), (ours, plain)


@exhaustive
@pytest.mark.parametrize("kind", KINDS)
def test_accuracy(backend, rng, kind):
    assert_as_accurate_as_the_plain_kernel(rng, kind, 1, 2, 2, 128, 128, head_dim=64)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "lognormal"])
@pytest.mark.parametrize("head_dim", [64, 128])
def test_accuracy_of_long_sequences(rng, kind, head_dim):
    assert_as_accurate_as_the_plain_kernel(rng, kind, 1, 2, 1, 1500, 2500, head_dim=head_dim)


def loop_errors(q, k, v, dy):
    """`errors` of float32 loops that add one term after another, for one sequence and one KV head."""

    def product(a, b):
        columns, rows = (nk.asarray(np.ascontiguousarray(x)) for x in (a.T, b))  # on the host, this takes minutes
        return nk.asnumpy(sum(columns[i, :, None] * rows[i] for i in range(len(b))))

    def gradients(product, q, k, v, dy):
        scale = q.shape[1] ** -0.5
        s = product(q, k.T) * scale
        p = np.exp(s - s.max(axis=1, keepdims=True))
        p /= product(p, np.ones_like(k[:, :1]))
        ds = p * (product(dy, v.T) - (dy * product(p, v)).sum(axis=1, keepdims=True)) * scale
        return product(ds, k), product(ds.T, q), product(p.T, dy)

    matrices = [x.reshape(-1, x.shape[-1]) for x in (q, k, v, dy)]
    pairs = zip(gradients(product, *matrices), gradients(np.matmul, *map(wide, matrices)), strict=True)
    return np.array([np.linalg.norm(got - want) / np.linalg.norm(want) for got, want in pairs])


@pytest.mark.gpu
@pytest.mark.parametrize("head_dim", [64, 128])
def test_long_lognormal_sequences_are_no_worse_than_a_loop(rng, head_dim):
    """A few terms make up the whole error, so it takes several draws. `tiled` sums in blocks, and can do better."""
    draws = [data(rng, "lognormal", 1, 2, 1, 1500, 2500, head_dim=head_dim) for _ in range(6)]
    ours, plain = np.mean([(errors(KERNEL, *arrays), loop_errors(*arrays)) for arrays in draws], axis=0)
    assert (ours <= plain).all(), (ours, plain)


@pytest.mark.gpu
def test_the_bits_repeat(rng):
    call = backward(*floats(rng, 2, 4, 2, 1200, 1200, head_dim=128), causal=True)
    assert [x.tobytes() for x in run(KERNEL, call)] == [x.tobytes() for x in run(KERNEL, call)]


@exhaustive
def test_high_precision_keeps_about_16_bits(backend, rng):
    arrays = *floats(rng, 1, 1, 1, 70, 70), random(rng, (1, 1, 70, 32), np.float32)
    found = errors(KERNEL, *arrays, precision="high")
    assert (2.0**-20 < found).all() and (found < 2.0**-15).all()


@pytest.mark.parametrize(("card", "kernel"), [(H100, KERNEL), (A100, KERNEL), (RTX_4090, "tiled"), (T4, "tiled")])
def test_which_cards_use_it(rng, card, kernel):
    def chosen(head_dim):
        return program_of(backward(*floats(rng, 1, 1, 1, 300, 300, head_dim=head_dim)), (), {}, card).choices[0]

    assert (chosen(128).kernel.name, chosen(256).kernel.name) == (kernel, "tiled")


@exhaustive
@pytest.mark.parametrize("card", [A100, H100], ids=lambda card: card.architecture)
@pytest.mark.parametrize("head_dim", [64, 128])
def test_it_compiles(rng, card, head_dim):
    """ptxas fills the registers with products in flight, and so spills a few values that the mainloop only reads."""
    program = program_of(backward(*floats(rng, 1, 1, 1, 300, 300, head_dim=head_dim)), (), {}, card)
    sweeps = [launch.binary() for launch in program.launches[3:5]]
    assert all("bf16x6" in binary.name and binary.resources.stack_bytes <= 128 for binary in sweeps)
    assert not any(map(float64_arithmetic, sweeps))
