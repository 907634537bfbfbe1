"""Tall and thin products, and batches of tiny ones."""

import numpy as np
import pytest

import numbakern as nk
from tests.gemm.dense.test_kernels import check, operands
from tests.gemm.dense.test_symmetric import check_gram
from tests.support.checks import random

F32, F64 = np.float32, np.float64


def test_short(backend, rng):
    check("short_k", None, *operands(rng, F32, 700, 8, 40, "kn"))
    check("short_k", None, *operands(rng, F32, 4, 4, 4, "kn", (300,)))
    check("short_k", None, *operands(rng, F32, 16, 16, 16, "kn", (21,)))
    check("short_k", None, *operands(rng, F32, 3, 3, 3, "kn", (300,)))


def test_long(backend, rng):
    check("long_k", None, *operands(rng, F32, 16, 16, 9001, "mn"))
    with nk.options(kernel="long_k"):
        check_gram(nk.asarray(random(rng, (12001, 16), F32)).T)
        check_gram(nk.asarray(random(rng, (1200, 17), F32)).T)


def test_more(backend, rng):
    check("long_k", None, *operands(rng, F32, 16, 16, 9001, "kk"))
    a, b = operands(rng, F32, 700, 8, 40, "kn")
    check("short_k", None, a[:, :39], b[:39])
    check("short_k", None, a[:, 1:], b[1:])
