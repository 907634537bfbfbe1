import numpy as np
import pytest

import numbakern as nk
from numbakern.base.hardware import H100
from numbakern.nn.norm_softmax.grad import along_axis_backward, norm_backward
from tests.support.checks import assert_close, epsilon, random, wide
from tests.support.compiling import compiled, float64_arithmetic
from tests.support.gradients import check_against_numpy, check_differences

on_host, exhaustive = pytest.mark.targets("numpy", gpu=False), pytest.mark.exhaustive
BF16 = np.dtype(nk.bfloat16)
OTHER_MOMENTS = [nk.rms_norm, nk.normalize]
ALONG_AXIS = [nk.softmax, nk.log_softmax, nk.normalize]
ACTIVATIONS = [
    (nk.relu, {}),
    (nk.silu, {}),
    (nk.gelu, {}),
    (nk.gelu, {"approximate": "tanh"}),
    (nk.silu_and_mul, {}),
    (nk.gelu_and_mul, {"approximate": "tanh", "reverse": True}),
]


def norm_arguments(rng, op, shape, dtype, residual=None):
    vectors = ("weight", "bias") if op is nk.layer_norm else ("weight",)
    arguments = {"x": random(rng, shape, dtype)} | {name: random(rng, shape[-1], dtype) for name in vectors}
    return arguments | ({"residual": random(rng, residual, dtype)} if residual else {})


@on_host
@pytest.mark.parametrize("op", [nk.rms_norm, nk.layer_norm])
@pytest.mark.parametrize(("residual", "return_sum"), [(None, False), (None, True), ((3, 7), False), ((2, 1, 7), True)])
def test_the_norms_definitions(backend, rng, op, residual, return_sum):
    arguments = norm_arguments(rng, op, (2, 3, 7), "d", residual)
    for only_dy in (False, True):
        check_differences(op, **arguments, eps=0.1, return_sum=return_sum, expect=arguments, only_dy=only_dy)
    check_differences(op, arguments["x"][0, 0], expect="x")


@on_host
@pytest.mark.parametrize("axis", [-1, 0, 1])
@pytest.mark.parametrize("op", ALONG_AXIS)
def test_the_definitions_along_an_axis(backend, rng, op, axis):
    check_differences(op, random(rng, (4, 3, 7), "d"), axis)


@on_host
def test_normalize_below_its_floor(backend, rng):
    check_differences(nk.normalize, random(rng, (4, 7), "d") * [[1], [1e-3], [0], [5]], eps=0.1)


@pytest.mark.parametrize("backend_name", ["numpy", pytest.param("emulator:sm_90", marks=exhaustive)])
@pytest.mark.parametrize(("op", "keywords"), ACTIVATIONS)
def test_the_activations_definitions(backend_name, rng, op, keywords):
    with nk.options(backend=backend_name):
        check_differences(op, 3 * random(rng, (3, 10), "d"), **keywords)


@pytest.mark.parametrize("op", [nk.layer_norm, nk.rms_norm, *ALONG_AXIS])
@exhaustive
def test_the_kernels_pass_central_differences(backend, rng, op):
    arguments = {"x": random(rng, (5, 40), "d")} if op in ALONG_AXIS else norm_arguments(rng, op, (5, 40), "d", (5, 40))
    check_differences(op, **arguments)


@pytest.mark.parametrize("shape", [(1, 8), (300, 24), (2, 5, 776), (3, 8192), (0, 16), (3, 0)])
@pytest.mark.parametrize("op", [nk.rms_norm, nk.layer_norm])
def test_norms(backend, rng, op, shape):
    keywords = {"residual": random(rng, shape, BF16), "return_sum": True} if op is nk.rms_norm else {}
    check_against_numpy(op, **norm_arguments(rng, op, shape, BF16), **keywords, rms=5e-3, worst=0.1)


@pytest.mark.targets("sm_75")
@pytest.mark.parametrize("kernel", [pytest.param("registers", marks=exhaustive), "streamed"])
def test_groups_take_many_rows(backend, rng, kernel):
    x, residual, dy, dsum = (
        nk.asarray(random(rng, (7, 4201), np.float32))[:, :: 1 + (kernel == "registers")] for _ in range(4)
    )
    weight = random(rng, x.shape[-1], np.float16)
    keywords = {"eps": 1e-5, "summed": {"weight": np.dtype("f"), "bias": np.dtype("f")}}
    with nk.options(kernel=kernel):
        got = norm_backward("layer_norm", x, residual, weight, dy, dsum, **keywords)
    with nk.options(backend="numpy"):
        want = norm_backward("layer_norm", *map(wide, (x, residual, weight, dy, dsum)), **keywords)
    for pair in zip(got[:3], want[:3], strict=True):
        assert_close(*pair, 4e-7, 1e-5)


@pytest.mark.targets("numpy", "sm_90")
@pytest.mark.parametrize("op", [nk.layer_norm, *(pytest.param(op, marks=exhaustive) for op in OTHER_MOMENTS)])
def test_rows_of_any_size_or_mean(backend, rng, op):
    x, dy = random(rng, (2, 7, 64), np.float32)
    x = (x * [[1], [1e30], [1e-30], [1], [0], [0], [1e-8]] + [[0], [0], [0], [1e5], [0], [3e37], [0]]).astype("f")
    dy[5] *= 1e20
    got = nk.vjp(op, x)[1](dy)["x"]
    with nk.options(backend="numpy"):
        want = nk.vjp(op, wide(x))[1](dy)["x"]
    for pair in zip(got, want, strict=True):
        assert_close(*pair, 1e-6)


@pytest.mark.parametrize(
    ("op", "shape", "axis"),
    [
        (nk.softmax, (5, 264), -1),
        pytest.param(nk.softmax, (2, 24, 5), 1, marks=exhaustive),
        pytest.param(nk.log_softmax, (2, 4099), -1, marks=exhaustive),
        pytest.param(nk.normalize, (3, 16392), -1, marks=exhaustive),
    ],
)
def test_along_an_axis(backend, rng, op, shape, axis):
    x = random(rng, shape, np.float16)
    x[0, 3] = 0 if op is nk.normalize else -np.inf
    check_against_numpy(op, x, axis, rms=1.5e-3, worst=0.1)


@pytest.mark.targets("numpy", "sm_90")
@pytest.mark.parametrize(("op", "keywords"), ACTIVATIONS)
def test_activations(backend, rng, op, keywords):
    x = np.concatenate([np.linspace(-12, 12, 996), [-1e30, -200, 200, 1e30]]).astype(np.float32)
    if "_and_" in op.__name__:
        x = 3 * random(rng, (2, 5, 48 if op is nk.silu_and_mul else 26), np.float32)
    check_against_numpy(op, x, **keywords, rms=4 * epsilon("f"), worst=50 * epsilon("f"))


@pytest.mark.targets(exhaustive=["sm_90"])
def test_the_sums_for_the_weight_repeat_their_bits(backend, rng):
    arguments = norm_arguments(rng, nk.layer_norm, (600, 24), BF16)
    y, pullback = nk.vjp(nk.layer_norm, **arguments)
    first, second = pullback(y), pullback(y)
    assert all(first[name].tobytes() == second[name].tobytes() for name in arguments)


@pytest.mark.parametrize("formula", ["rms_norm", "layer_norm"])
@pytest.mark.parametrize("dtype", [BF16, pytest.param("f", marks=exhaustive)])
@pytest.mark.parametrize("extras", [False, pytest.param(True, marks=exhaustive)])
def test_the_norms_compile_cleanly(formula, dtype, extras):
    x = np.zeros((4096, 4096), dtype)
    summed = dict.fromkeys(["weight", "bias"][: 1 + (formula == "layer_norm")], BF16)
    other = x if extras else None
    binaries = compiled(H100, norm_backward, formula, x, other, x[0], x, other, eps=1e-6, summed=summed)
    assert float64_arithmetic(binaries[0]) == []


@exhaustive
@pytest.mark.parametrize("width", [1001, 8192, 50257, 131072])
@pytest.mark.parametrize("dtype", [BF16, "f"])
@pytest.mark.parametrize("formula", ["softmax", "log_softmax", "normalize"])
def test_the_others_compile_cleanly(formula, dtype, width):
    x = np.zeros((4, width), dtype)
    assert float64_arithmetic(compiled(H100, along_axis_backward, formula, x, x, axis=-1)[0]) == []


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(3000, 1024), (700, 8192), (40000, 64), (300, 12288)])
def test_more_rows_than_groups(rng, shape):
    check_against_numpy(nk.layer_norm, **norm_arguments(rng, nk.layer_norm, shape, BF16), rms=4e-3, worst=0.1)
