"""float32 in chunks, by the bfloat16 split: its error beside a plain loop's, its guards, and `precision`."""

import numpy as np
import pytest

import numbakern as nk
from numbakern.base import hardware
from numbakern.base.options import override
from numbakern.base.trees import present
from numbakern.call.explain import program_of
from numbakern.scans.linear_attention.plans import ChunkedConfig
from tests.scans.linear_attention.models import (
    OPS,
    check,
    expected,
    inputs,
    main_operand,
    some,
    stand_ins,
    with_random_state,
)
from tests.support.checks import assert_close, wide
from tests.support.compiling import compiled, float64_arithmetic

KERNEL, F32, SIZE = "chunked_bf16x6", np.float32, {"keys": 24, "values": 24}
HEADS = {"mamba2": (128, 64), "mamba3": (128, 64), "keyed": (64, 128), "delta": (128, 128), "rwkv7": (64, 64)}
KINDS = ("normal", "no decay", "scaled keys", "bumps", "subnormal", "steep", "lognormal", "positive", "one key")


@pytest.fixture
def forced():
    with nk.options(kernel=KERNEL):
        yield


def data(rng, model, kind, **sizes):
    given = inputs(rng, model, F32, **sizes)
    readers, writers = ([given[name] for name in names if name in given] for names in ("qrCa", "kBb"))
    q, v, decay = readers[0], main_operand(given), given["A" if "A" in given else "log_decay"]
    if kind == "steep":
        decay *= 10 if model == "rwkv7" else 40
    elif kind == "no decay":
        decay[...] = 0
    elif kind == "positive":
        for x in (q, writers[0], v):
            x[...] = abs(x)
    elif kind == "lognormal":
        for x in (q, v):
            x *= np.exp(2 * rng.standard_normal(x.shape))
    elif kind == "scaled keys":  # the delta rule's keys must stay unit vectors, and Mamba-3 mixes each pair
        scales = 2.0 ** rng.integers(-30, 31, q.shape[3] // 2).repeat(2) if "beta" not in given else 1
        for x in readers:
            x *= scales
        for x in writers:
            x /= scales
    elif kind == "bumps":
        v[...] = np.exp(-((np.arange(v.shape[3]) - rng.uniform(0, v.shape[3], (*v.shape[:3], 1))) ** 2) / 8)
    elif kind == "one key":
        for x in writers + readers[1:]:
            x[...] = x[:, :1]
    elif kind == "subnormal":
        v *= 1e-39
    return given


def assert_as_exact_as_a_loop(model, given):
    """The plain loops are the recurrent kernel and NumPy's, whose sums are trees. The fast path must have served."""
    want, results = expected(model, given)[0], []
    for options in ({"kernel": KERNEL}, {"kernel": "recurrent"}, {"backend": "numpy"}):
        with nk.options(**options):
            results.append(OPS[model](**given))
    ours, *loops = (np.linalg.norm(y - want) for y in results)
    assert ours <= max(loops)
    assert not np.array_equal(results[0], results[1])
    return results[0]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("model", some(OPS, "mamba2", "delta"))
def test_the_error_beside_a_loops(backend, rng, model, kind):
    assert_as_exact_as_a_loop(model, data(rng, model, kind, length=64, **SIZE))


@pytest.mark.gpu
@pytest.mark.parametrize("model", HEADS)
def test_full_heads_are_as_exact_as_a_loop_and_their_bits_repeat(rng, model, forced):
    for kind in KINDS:
        given = data(rng, model, kind, length=250, keys=HEADS[model][0], values=HEADS[model][1])
        y = assert_as_exact_as_a_loop(model, given)
        np.testing.assert_array_equal(OPS[model](**given), y)


@pytest.mark.parametrize("model", some(OPS, "mamba3", "delta", "rwkv7"))
def test_packed_sequences_with_states(backend, rng, model, forced):
    """The longest goes round the slots again."""
    given = inputs(rng, model, F32, length=140, **SIZE) | {"cu_seqlens": np.array([0, 0, 3, 3, 19, 138], np.int32)}
    check(model, with_random_state(rng, model, given))


@pytest.mark.parametrize("model", some(OPS, "delta"))
def test_segments(backend, rng, model):
    given = inputs(rng, model, F32, length=150, heads=1, **SIZE) | {"cu_seqlens": np.array([0, 20, 20, 150])}
    with override(kernel=KERNEL, config=ChunkedConfig(2, 4, 1, segments=4)):
        check(model, with_random_state(rng, model, given))


@pytest.mark.exhaustive
def test_groups_odd_sizes_strides_and_other_dtypes(backend, rng, forced):
    given = inputs(rng, "delta", F32, batch=2, length=19, heads=4, groups=2, keys=21, values=19)
    given["q"], given["v"] = given["q"].astype(nk.bfloat16), nk.asarray(given["v"])[:, ::-1]
    y = nk.gated_delta_rule(**given, out=nk.empty((19, 4, 19, 2), F32).T)
    assert_close(y, expected("delta", given)[0], 2e-7, 4e-6)


@pytest.mark.exhaustive
@pytest.mark.parametrize("model", ["mamba3", "keyed", "delta", "rwkv7"])
@pytest.mark.parametrize(("keys", "values"), [(1, 8), (128, 136), (256, 72)])
def test_head_sizes(backend, rng, model, keys, values):
    check(model, with_random_state(rng, model, inputs(rng, model, F32, heads=1, keys=keys, values=values)))


@pytest.mark.exhaustive
@pytest.mark.targets("sm_80", gpu=False)
def test_ampere(backend, rng, forced):
    check("mamba3", inputs(rng, "mamba3", F32, length=100, heads=1, keys=128, values=64))


def test_small_integers_are_exact(backend, rng, forced):
    given = inputs(rng, "delta", F32, **SIZE)
    given["q"], given["v"] = (rng.integers(-300, 300, given[name].shape).astype(F32) for name in "qv")
    given["k"] = np.eye(24, dtype=F32)[rng.integers(24, size=given["beta"].shape)]
    given["beta"][:], given["log_decay"][:] = 1, 0
    np.testing.assert_array_equal(nk.gated_delta_rule(**given, scale=1), expected("delta", given | {"scale": 1})[0])


@pytest.mark.parametrize("model", some(("mamba2", "keyed", "linear"), "mamba2", "keyed"))
@pytest.mark.parametrize(
    "scales",
    [
        (1e-25, 1e-25, 1e28),
        (1e-42, 1, 1e10),
        (1e10, 1e-42, 1e10),
        (1e20, 1e-20, 1e-15),
        (1e-30, 1e-8, 8e37),
        (8e37, 1e-20, 1e-12),
        (1e-36, 1, 1),
    ],
    ids=str,
)
def test_the_ends_of_the_range(backend, rng, model, scales, forced):
    given = inputs(rng, model, F32, **SIZE)
    for name, scale in zip("CBx" if model == "mamba2" else "qkv", scales, strict=True):
        given[name] *= scale
    if model == "mamba2":
        given["D"][:] = 0
    assert_close(OPS[model](**given), expected(model, given)[0], 3e-7, 1e-5)


@pytest.mark.parametrize("model", ["delta", "rwkv7"])
@pytest.mark.parametrize("log_decay", [-2.9, -7, -np.inf])
def test_a_large_state_decays_through_the_whole_range(backend, rng, model, log_decay, forced):
    """Each token's outputs are accurate, though the decay over a chunk may underflow."""
    given = inputs(rng, model, F32, length=18, **SIZE)
    given["log_decay"][:] = log_decay
    for name in {"v", "beta", "b"} & set(given):
        given[name][:] = 0
    given["initial_state"] = 1e22 * rng.standard_normal((1, 2, 24, 24), F32)
    y, want = OPS[model](**given), expected(model, given)[0]
    for token in range(18):
        assert_close(y[:, token], want[:, token], 1e-6)


@pytest.mark.parametrize("model", some(OPS, "delta", "mamba2"))
@pytest.mark.parametrize("value", [np.nan, np.inf, 3.4e38])
def test_infinities_and_nans_are_the_recurrent_kernels(backend, rng, model, value):
    clean = inputs(rng, model, F32, **SIZE)
    meaningless = "angles" if np.isfinite(value) else None  # such an angle has no digits left modulo 2π
    for name in (name for name, array in clean.items() if np.ndim(array) >= 3 and name != meaningless):
        given = clean | {name: clean[name].copy()}
        given[name][(0, 25, 1, 3)[: given[name].ndim]] = value
        with nk.options(kernel=KERNEL):
            y = OPS[model](**given)
        with nk.options(kernel="recurrent"):
            want = OPS[model](**given)
        # The gate comes last, so a huge one only magnifies the two kernels' ordinary rounding.
        gate = np.maximum(given["z"], 1) if name == "z" and np.isfinite(value) else 1
        np.testing.assert_allclose(y / gate, want / gate, rtol=1e-5, atol=1e-5, err_msg=name)


def test_high_keeps_about_16_bits(backend, rng, forced):
    given = inputs(rng, "delta", F32, **SIZE)
    want = expected("delta", given)[0]
    y = nk.gated_delta_rule(**given, precision="high")
    assert_close(y, want, 2**-16)
    assert np.linalg.norm(wide(y) - want) > 2**-21 * np.linalg.norm(want)
    np.testing.assert_array_equal(nk.gated_delta_rule(**given, precision="tf32"), y)
    np.testing.assert_array_equal(nk.vjp(nk.gated_delta_rule, **given, precision="high")[0], y)
    np.testing.assert_array_equal(nk.gated_delta_rule(**given, precision="tf32x3"), nk.gated_delta_rule(**given))


@pytest.mark.targets("numpy", "sm_90")
@pytest.mark.parametrize("model", OPS)
def test_an_unknown_precision_is_refused(backend, rng, model):
    with pytest.raises(ValueError, match="precision is 'low'; expected one of highest, high"):
        OPS[model](**inputs(rng, model, np.float64, length=1), precision="low")


@pytest.mark.parametrize("model", HEADS)
@pytest.mark.parametrize("card", hardware.KNOWN, ids=lambda card: card.architecture)
def test_it_is_the_choice_where_it_pays(rng, model, card):
    program = program_of(OPS[model], (), stand_ins(rng, model, F32, 4, 1024, 64, *HEADS[model]), card)
    pays = card in (hardware.A100, hardware.H100, hardware.B200)
    assert program.choices[-1].kernel.name == (KERNEL if pays else "recurrent")
    assert all(launch.geometry.shared_bytes <= card.shared_per_block for launch in program.launches)
    assert model == "mamba3" or program.scratch_bytes <= 256 * 4 * 64  # its 42 angles are copied, to align them


@pytest.mark.parametrize("model", HEADS)
def test_the_retry_is_cut_into_the_recurrent_kernels_segments(rng, model):
    given = stand_ins(rng, model, F32, 1, 8192, 2, 64, 64)
    program = program_of(OPS[model], (), given, hardware.H100)
    with nk.options(kernel="recurrent"):
        plain = program_of(OPS[model], (), given, hardware.H100)
    assert program.choices[-1].kernel.name == KERNEL and plain.choices[-1].config.segments > 1
    ours, theirs = ([(launch.source, launch.geometry.grid) for launch in each.launches] for each in (program, plain))
    assert ours[-len(theirs) :] == theirs


@pytest.mark.exhaustive
@pytest.mark.parametrize("model", ["mamba3", "delta"])
def test_a_retry_in_segments_gives_the_recurrent_kernels_bits(backend, rng, model, forced):
    """One head's values are too large for the split, and another's NaN needs the retry's own retry."""
    given = inputs(rng, model, F32, length=260, heads=3, **SIZE)
    main_operand(given)[0, 70, 0] *= 1e20
    main_operand(given)[0, 200, 1, 0] = np.nan
    y = OPS[model](**given)
    with nk.options(kernel="recurrent"):
        assert nk.explain(OPS[model], **given).config.segments > 1
        want = OPS[model](**given)
    np.testing.assert_array_equal(y[:, :, :2], want[:, :, :2])
    assert not np.array_equal(y[:, :, 2], want[:, :, 2])
    assert_close(y[:, :, 2], want[:, :, 2], 1e-6)


@pytest.mark.parametrize("model", some(HEADS, "mamba2"))
def test_the_usual_shapes_compile_cleanly(rng, model):
    binaries = compiled(hardware.H100, OPS[model], **stand_ins(rng, model, F32, 4, 1024, 64, HEADS[model][0], 64))
    assert "bf16.bf16" in binaries[0].ptx and not any(map(float64_arithmetic, binaries[1:]))


@pytest.mark.parametrize("model", some(OPS, "mamba3", "delta"))
@pytest.mark.parametrize("segments", [1, pytest.param(3, marks=pytest.mark.exhaustive)])
def test_a_head_is_given_up_in_any_chunk(backend, rng, model, segments):
    """The first head fails at once, and the second in one warp, once the slots have gone round. The third is sound."""
    given = inputs(rng, model, F32, length=170, heads=3, **SIZE)
    main_operand(given)[0, 2, 0] *= 1e20
    main_operand(given)[0, 70, 1, 20] = 1e20
    with override(kernel=KERNEL, config=ChunkedConfig(2, 4, 1, segments)):
        y, state = OPS[model](**given, return_state=True)
    with nk.options(kernel="recurrent"):
        want, want_state = OPS[model](**given, return_state=True)
    np.testing.assert_array_equal(y[:, :, :2], want[:, :, :2])
    for part, want_part in zip(present(state), present(want_state), strict=True):
        np.testing.assert_array_equal(part[:, :2], want_part[:, :2])
    assert not np.array_equal(y[:, :, 2], want[:, :, 2])
    assert_close(y[:, :, 2], want[:, :, 2], 1e-6)
