"""`parallel_for`, `@nk.kernel` and `cuda_kernel`."""

import math
from typing import Any, NamedTuple

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numba import cuda

import numbakern as nk
from numbakern.base import hardware
from numbakern.inline import arguments
from tests.support.checks import guarded, random
from tests.support.compiling import compiled, float64_arithmetic
from tests.support.strategies import assert_same, seeded, twins

everywhere = pytest.mark.targets("numpy", "sm_90")


class Spring(NamedTuple):
    stiffness: Any
    rest: tuple[float, int]


class World(NamedTuple):
    position: Any
    spring: Spring


def scale(i, x, y, factor=2.0):
    y[i] = x[i] * factor


@everywhere
@seeded(12)
@given(data=st.data(), rows=st.integers(0, 300), columns=st.integers(1, 3), on_host=st.booleans())
def test_any_strides(backend, data, rows, columns, on_host):
    def reverse(i, x, y):
        for j in range(x.shape[1]):
            y[i, j] = x[i][-1 - j]

    (a, x), (b, y) = (data.draw(twins((rows, columns), "i4")) for _ in range(2))
    nk.parallel_for(rows, reverse, *((a, b) if on_host else (x, y)))
    assert_same(b if on_host else y, a[:, ::-1])


@everywhere
def test_structs_and_every_kind_of_scalar(backend):
    def pull(i, world, flag, small, z, half, nothing):
        if flag and nothing is None:
            rest = world.spring.rest[0] + world.spring.rest[1]
            world.position[i] = world.spring.stiffness[i] * rest + small + z.real - z.imag + half

    with guarded(70, "f8") as position:
        world = World(position, Spring(list(range(70)), (0.5, 2)))
        nk.parallel_for(70, pull, world, True, np.int8(-3), np.complex64(1 - 2j), np.float16(0.25), None)
        assert_same(position, np.arange(70) * 2.5 + 0.25)


@everywhere
@pytest.mark.parametrize("dtype", [np.float16, nk.bfloat16])
def test_half_arrays_are_read_as_float32(backend, rng, dtype):
    def body(i, x, y, roots):
        value = x[i]
        if i % 2:
            value = max(value, 0.5) * 3
        y[i] += value * x[i] + 1
        roots[i] = math.sqrt(abs(x[i]))

    a, y, roots = random(rng, 99, dtype), np.ones(99, dtype), np.empty(99, "f4")
    nk.parallel_for(99, body, a, y, roots)
    x = a.astype("f4")
    value = np.where(np.arange(99) % 2, np.maximum(x, 0.5) * 3, x)
    assert_same(y, (1 + (value * x + 1)).astype(dtype))
    assert_same(roots, np.sqrt(abs(x)))


@everywhere
def test_atomics_and_local_arrays(backend, rng):
    def count(i, values, counts):
        pair = cuda.local.array(2, np.int64)
        pair[0], pair[1] = values[i] % 5, 1
        cuda.atomic.add(counts, pair[0], pair[1])

    values, counts = rng.integers(0, 99, 500), nk.zeros(5, "i4")
    nk.parallel_for(500, count, values, counts)
    assert_same(counts, np.bincount(values % 5).astype("i4"))


@everywhere
def test_host_arrays_that_share_memory(backend):
    a = np.arange(8.0)
    nk.parallel_for(8, scale, a, a)
    nk.parallel_for(4, scale, a[::2], a[1::2], -1.0)
    nk.parallel_for(4, scale, a[1::2], a[::2], 3.0)
    assert_same(a, np.array([-0.0, -0.0, -12, -4, -24, -8, -36, -12]))


def test_new_scalars_and_fresh_lambdas_reuse_the_launch(backend):
    x, sizes = nk.full(3, 1.0), set()
    for factor in (2.0, 3.0, 0.5):

        def body(i, x, factor):
            x[i] *= factor

        nk.parallel_for(3, body, x, factor)
        sizes.add(len(arguments._launches))
    assert len(sizes) == 1
    assert_same(x, np.full(3, 3.0))


def test_a_loop_keeps_to_float32():
    def body(i, x):
        x[i] = 0.5 * x[i] + math.pi

    (binary,) = compiled(hardware.T4, nk.parallel_for, 9, body, np.empty(9, "f4"))
    assert (
        not float64_arithmetic(binary)
        and "ld.global" in binary.ptx
        and "st.global.f32" in binary.ptx.replace("b32", "f32")
    )


def test_bad_loops(backend):
    x = nk.zeros(4)
    with pytest.raises(ValueError, match="n is -1"):
        nk.parallel_for(-1, scale, x, x)
    with pytest.raises(TypeError, match="body takes 4 arguments; expected a function of 2"):
        nk.parallel_for(4, scale, x)
    with pytest.raises(TypeError, match=r"y\.position is dict"):
        nk.parallel_for(4, scale, x, World({}, None))
    with pytest.raises(ValueError, match="y is not aligned"):
        nk.parallel_for(4, scale, x, nk.zeros(40, "u1")[1:33].view("f8"))
    with pytest.raises(nk.CompileError, match=r"y\[i\] = x\[i\] \* factor"):
        nk.parallel_for(4, scale, x, [0.0] * 4)
    with nk.options(backend="numpy"), pytest.raises(ValueError, match="x is an array of the"):
        nk.parallel_for(4, scale, x, x)


def larger(a, b):
    return a if a > b else b


@nk.kernel
def block_maxima(x, out):
    tile, thread = cuda.shared.array(0, np.float32), cuda.threadIdx.x
    tile[thread] = x[cuda.blockIdx.y, cuda.grid(1)]
    step = cuda.blockDim.x // 2
    while step:
        cuda.syncthreads()
        if thread < step:
            tile[thread] = larger(tile[thread], tile[thread + step])
        step //= 2
    if thread == 0:
        out[cuda.blockIdx.y, cuda.blockIdx.x] = tile[0]


def test_kernel(backend, rng):
    a, out = random(rng, (3, 128), "f4"), np.zeros((3, 2), "f4")
    block_maxima[(2, 3), 64, None, 256](nk.asarray(a), out)
    assert_same(out, a.reshape(3, 2, 64).max(-1))
    block_maxima[0, 64](a, out)
    with pytest.raises(ValueError, match="shared_bytes is 1000000"):
        block_maxima[1, 64, None, 10**6](a, out)


@pytest.mark.targets("numpy", gpu=False)
def test_bad_launches(backend):
    for shape, message in (((1, 2048), "block is 2048"), ((1, (64, 64)), "1024 threads"), (((1, 70000), 1), "grid is")):
        with pytest.raises(ValueError, match=message):
            block_maxima[shape]
    for call in (lambda: block_maxima[4], lambda: block_maxima[1.5, 1], block_maxima):
        with pytest.raises(TypeError, match="expected"):
            call()
    for launchable in (block_maxima, AXPY):
        with pytest.raises(ValueError, match="the back end is numpy"):
            launchable[1, 1](np.zeros(1), np.zeros(1))


AXPY = nk.cuda_kernel(
    """
    namespace mine {
    template <class T> __global__ void axpy(int n, T a, const T* __restrict__ x, T* y, bool negate, long long* unused) {
        int i = blockIdx.x * blockDim.x + threadIdx.x;
        if (i < n && !unused) y[i] += (negate ? -a : a) * x[i] * GAIN;
    }
    }
    """,
    "mine::axpy<float>",
    options=["-DGAIN=2"],
)


def test_cuda_kernel(backend):
    x, y = np.arange(6, dtype="f4").reshape(2, 3), np.ones((3, 2), "f4")
    AXPY[2, 4](6, 3, nk.asarray(x), y.T, False, None)
    assert_same(y.T, 1 + 6 * x)
    with guarded((2, 3), "f4") as out:
        out[...] = 1
        AXPY[1, 32](np.int64(6), 0.5, x, out, True, None)
        assert_same(out, 1 - x)


def test_cuda_kernel_checks_its_arguments(backend):
    x = nk.zeros(6, "f4")
    for args, error, message in (
        ((6, 1.0, x), TypeError, "given 3 arguments; expected 6"),
        ((6.0, 1.0, x, x, 0, None), TypeError, "argument 1 is 6.0"),
        ((2**31, 1.0, x, x, 0, None), ValueError, "fits int32"),
        ((6, 1.0, np.zeros(6), x, 0, None), TypeError, "argument 3 has dtype float64; expected float32"),
        ((6, 1.0, 1.0, x, 0, None), TypeError, "pointer"),
        ((3, 1.0, x[::2], x, 0, None), ValueError, "C-contiguous"),
        ((6, 1.0, x, np.broadcast_to(np.float32(0), 6), 0, None), ValueError, "read-only"),
    ):
        with pytest.raises(error, match=message):
            AXPY[1, 32](*args)


def test_cuda_kernel_with_headers(backend):
    source = """#include <cuda_fp16.h>
    extern "C" __global__ void widen(const __half* x, float* y) { y[threadIdx.x] = __half2float(x[threadIdx.x]); }"""
    y = np.zeros(3, "f4")
    nk.cuda_kernel(source, "widen")[1, 3](np.array([1, 0.5, -2], "f2"), y)
    assert_same(y, np.array([1, 0.5, -2], "f4"))


def test_cuda_kernel_errors_point_at_the_line(backend):
    with pytest.raises(nk.CompileError, match=r'source\(2\): error: identifier "y"'):
        nk.cuda_kernel("__global__ void f(int* x) {\n *x = y; }", "f")[1, 1](None)
    with pytest.raises(nk.CompileError, match='"g" is undefined'):
        nk.cuda_kernel("__global__ void f() {}", "g")[1, 1]()
    with pytest.raises(nk.CompileError, match="parameter 1 of f is a class"):
        nk.cuda_kernel("__global__ void f(float2 x) {}", "f")[1, 1](0)


@everywhere
def test_a_loop_in_a_graph_runs_at_each_replay(backend):
    x = nk.full(3, 1.0)
    replay = nk.capture(lambda: nk.parallel_for(3, scale, x, x))
    assert_same(x, np.ones(3))
    replay()
    replay()
    assert_same(x, np.full(3, 4.0))
    with pytest.raises((ValueError, RuntimeError), match="NumPy"):
        nk.capture(lambda: nk.parallel_for(3, scale, x, np.zeros(3)))


def test_own_kernels_in_a_graph(backend):
    def step(x):
        y, top = nk.empty(64, "f4"), nk.empty((1, 1), "f4")
        nk.parallel_for(64, scale, x, y)
        AXPY[1, 64](64, 1, x, y, False, None)
        block_maxima[1, 64, None, 256](y[None], top)
        return top

    replay = nk.capture(step, np.zeros(64, "f4"))
    for last in (5, 7):
        assert replay(np.linspace(0, last, 64, dtype="f4")) == 4 * last


@pytest.mark.gpu
def test_a_tensor_is_written_in_place_on_its_stream():
    torch = pytest.importorskip("torch")
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**7)
        x = torch.ones(1000, device="cuda", dtype=torch.bfloat16)
        nk.parallel_for(1000, scale, x, x)
        assert x.float().sum().item() == 2000
