"""What `numbakern.array_api` adds to NumPy's functions. docs/internals/other-projects.md has the standard's suite."""

import numpy as np
import pytest

import numbakern as nk
from numbakern import array_api as xp
from tests.support.strategies import assert_same

pytestmark = pytest.mark.targets("numpy", gpu=False)


def test_every_name_of_the_standard_is_there(backend):
    strict = pytest.importorskip("array_api_strict")
    own = {"Device", "ArrayAPIStrictFlags", "__version__"}
    assert {name for name in strict.__all__ if "array_api_strict" not in name} - own <= set(xp.__all__)
    assert set(strict.linalg.__all__) <= set(xp.linalg.__all__) and set(strict.fft.__all__) <= set(xp.fft.__all__)
    assert all(hasattr(module, name) for module in (xp, xp.linalg, xp.fft) for name in module.__all__)


def test_an_array_names_its_namespace(backend):
    x = nk.ones(1)
    assert x.__array_namespace__() is x.__array_namespace__(api_version="2023.12") is xp
    with pytest.raises(ValueError, match="api_version is '2020"):
        x.__array_namespace__(api_version="2020.10")


@pytest.mark.targets("numpy", "sm_90")
def test_devices_are_numbers(backend):
    info, x = xp.__array_namespace_info__(), xp.empty(3)
    assert x.device == info.default_device() and type(x.device) is int and x.device in info.devices()
    assert x.to_device(x.device) is x
    for device in info.devices():
        assert xp.empty_like(x, device=device).device == x.to_device(device).device == device
    with pytest.raises(TypeError, match="device is 'cpu'"):
        x.to_device("cpu")


def test_copies_are_made_as_asked(backend):
    x = xp.arange(4.0)
    assert xp.asarray(x) is xp.asarray(x, copy=False) is xp.from_dlpack(x) is x
    assert not any(np.shares_memory(x, y) for y in (xp.asarray(x, copy=True), xp.from_dlpack(x, copy=True)))
    for refused in ([1.0], np.ones(2), x.astype("f4")):
        with pytest.raises(ValueError, match="copy is False"):
            xp.asarray(refused, dtype=xp.float64, copy=False)
    with pytest.raises(BufferError, match="copy is False"):
        xp.from_dlpack(np.ones(2), copy=False)


def test_the_default_dtype_is_float64(backend):
    assert {make(2, dtype=None).dtype for make in (xp.empty, xp.zeros, xp.ones, xp.eye)} == {np.dtype("f8")}


def test_bfloat16_is_one_of_the_floats(backend):
    x = xp.ones(2, dtype=xp.bfloat16)
    assert xp.result_type(x, 1.0, xp.int8) == xp.bfloat16 and xp.result_type(x, xp.float16) == xp.float32
    assert xp.isdtype(x.dtype, ("bool", "numeric")) and not xp.isdtype(x.dtype, xp.float32)
    assert xp.finfo(x).eps == 2**-7


@pytest.mark.parametrize("n", [1, 6, 7])
def test_frequencies(backend, n):
    assert_same(xp.fft.fftfreq(n, d=0.3), np.fft.fftfreq(n, 0.3))
    assert_same(xp.fft.rfftfreq(n, d=0.3, dtype=xp.float32), np.fft.rfftfreq(n, 0.3).astype("f4"))


@pytest.mark.parametrize("shape", [(0,), (0, 0), (0, 3), (1, 0)])
def test_an_empty_axis_of_a_mask_fits_any(backend, shape):
    x, mask = np.ones((1, 3, 2)), np.zeros(shape, bool)
    assert_same(xp.asarray(x)[xp.asarray(mask)], x[mask])
