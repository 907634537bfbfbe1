"""An op that changes a NumPy array in place writes only what it changed."""

import numpy as np
import pytest

import numbakern as nk
from numbakern.runtime import staging

pytestmark = pytest.mark.targets("numpy", "sm_90")
LAYOUTS = {
    "dense": lambda: np.zeros((1, 1, 4, 8), "f4"),
    "strided": lambda: np.zeros((1, 1, 8, 8), "f4")[:, :, ::-2],
    "big-endian": lambda: np.zeros((1, 1, 4, 8), ">f4"),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_write_to_another_part_of_the_array_survives(backend, monkeypatch, layout):
    """The other write comes when a second thread's would be lost: between the upload and the download."""
    k_cache, v_cache, download = LAYOUTS[layout](), LAYOUTS[layout](), staging.download

    def interleaved(*args):
        k_cache[0, 0, 3] = 7
        return download(*args)

    monkeypatch.setattr(staging, "download", interleaved)
    new = np.ones((1, 1, 1, 8), "f4")
    nk.append_kv(k_cache, v_cache, new, 2 * new, [1])
    assert k_cache[0, 0].tolist() == [[value] * 8 for value in (0, 1, 0, 0 if backend == "numpy" else 7)]
    assert v_cache[0, 0].tolist() == [[value] * 8 for value in (0, 2, 0, 0)]


def test_an_empty_array_is_left_alone(backend):
    k_cache, v_cache = np.zeros((2, 0, 1, 4, 8), "f4")
    assert nk.append_kv(k_cache, v_cache, k_cache.copy(), v_cache.copy(), np.zeros(0, int)) is None
