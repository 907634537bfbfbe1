"""Ordinary Numba kernels, for what the compiler and libdevice emit that no handwritten PTX would."""

import math

import numpy as np
import pytest
from numba import cuda
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import gammaln

import numbakern as nk
from numbakern.runtime import backends

pytestmark = pytest.mark.usefixtures("backend")

THREADS = 64
PRIMES = np.array([2, 3, 5, 7, 11, 13, 17, 19])
FUNCTIONS = (math.log, math.log1p, math.sin, math.cos, math.tanh, math.erf, math.sqrt, math.atan, gammaln)


def call(kernel, blocks, *arrays):
    nk.kernel(kernel)[blocks, THREADS](*arrays)
    return arrays


@cuda.jit
def mathematics(x, out):
    i = cuda.grid(1)
    v, row = x[i], out[12 * i :]
    row[0], row[1], row[2], row[3], row[4] = math.exp(-v), math.log(v), math.log1p(v), math.sin(v), math.cos(v)
    row[5], row[6], row[7], row[8], row[9] = math.tanh(v), math.erf(v), math.sqrt(v), math.atan(v), math.lgamma(v)
    row[10], row[11] = math.pow(v, x[0]), math.fmod(v, x[0])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_libdevice(dtype):
    """The large arguments take the slow paths of sine and cosine."""
    x = np.geomspace(0.3, 1e20, 2 * THREADS).astype(dtype)
    first, *_ = exact = x.tolist()
    expected = [[math.exp(-v), *(f(v) for f in FUNCTIONS), v**first, math.fmod(v, first)] for v in exact]
    _, out = call(mathematics, 2, x, np.zeros(12 * x.size, dtype))
    limits = np.finfo(dtype)
    assert_allclose(out.reshape(-1, 12), expected, rtol=32 * limits.eps, atol=limits.tiny)


@cuda.jit
def tally(x, sums, counts):
    i, thread = cuda.grid(1), cuda.threadIdx.x
    primes = cuda.const.array_like(PRIMES)
    remainders = cuda.local.array(8, np.int64)
    partial = cuda.shared.array(THREADS, np.int64)
    for j in range(8):
        remainders[j] = x[i] % primes[j]
    partial[thread] = remainders[x[i] & 7] + x[i] // 7
    cuda.atomic.add(counts, remainders[2], 1)
    step = THREADS // 2
    while step:
        cuda.syncthreads()
        if thread < step:
            partial[thread] += partial[thread + step]
        step //= 2
    if thread == 0:
        sums[cuda.blockIdx.x] = partial[0]


def test_every_kind_of_memory():
    x = np.random.default_rng(0).integers(-(2**40), 2**40, 3 * THREADS)
    _, sums, counts = call(tally, 3, x, np.zeros(3, np.int64), np.zeros(5, np.int32))
    assert_array_equal(sums, (x % PRIMES[x & 7] + x // 7).reshape(3, -1).sum(axis=1))
    assert_array_equal(counts, np.bincount(x % 5))


@cuda.jit
def speak(x):
    if cuda.threadIdx.x == 1:
        print("thread", cuda.threadIdx.x, "has", x[1])


def test_print(capsys):
    if backends.device().backend == "cuda":
        pytest.skip("the driver prints when it likes")
    call(speak, 1, np.array([0, 2.5]))
    assert capsys.readouterr().out == "thread 1 has 2.500000\n"
