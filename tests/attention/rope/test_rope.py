import numpy as np
import pytest

import numbakern as nk
from numbakern.attention.rope.grad import ROPE_INPUT, ROPE_TABLES
from tests.attention.oracle import assert_refused
from tests.support.checks import assert_close, epsilon, guarded, random, wide

pytestmark = [pytest.mark.targets("numpy", "sm_75"), pytest.mark.usefixtures("backend")]


def tables(positions, pairs, dtype=np.float32):
    angles = np.arange(positions)[:, None] * 100.0 ** -(np.arange(pairs) / pairs)
    return np.cos(angles).astype(dtype), np.sin(angles).astype(dtype)


def by_complex_numbers(x, cos, sin, positions, interleaved):
    result, pairs = wide(x), np.arange(cos.shape[1])
    first, second = (2 * pairs, 2 * pairs + 1) if interleaved else (pairs, pairs + len(pairs))
    turned = (result[..., first] + 1j * result[..., second]) * (wide(cos) + 1j * wide(sin))[positions][:, None]
    result[..., first], result[..., second] = turned.real, turned.imag
    return result


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(("dtype", "size", "pairs"), [(nk.bfloat16, 48, 16), (np.float64, 7, 3)])
def test_rotation(rng, dtype, size, pairs, interleaved):
    x = nk.asarray(random(rng, (2, 9, 6, size), dtype)).swapaxes(1, 2)
    cos, sin = tables(20, pairs)
    for positions in (None, rng.integers(0, 20, (2, 9)), np.int32([[19], [4]])):
        with guarded(x.shape, dtype) as out:
            nk.rope(x, cos, sin, positions=positions, interleaved=interleaved, out=out)
        rows = np.broadcast_to(np.arange(9) if positions is None else positions, (2, 9))
        assert_close(out, by_complex_numbers(x, cos, sin, rows, interleaved), epsilon(dtype))


def test_in_place(rng):
    x, (cos, sin) = nk.asarray(random(rng, (1, 5, 3, 32), nk.bfloat16)), tables(3, 16)
    want = nk.asnumpy(nk.rope(x, cos, sin))
    assert nk.asnumpy(nk.rope(x, cos, sin, out=x)).tobytes() == want.tobytes()


@pytest.mark.parametrize("position", [-1, 2, 2**32])
def test_a_position_beyond_the_table(position):
    x, positions = np.ones((1, 1, 3, 7)), np.array([0, position, 1])
    message = f"positions holds {position}; expected values from 0 to 1, the rows of cos"
    assert_refused(message, lambda positions: nk.rope(x, *tables(2, 3), positions=positions), positions)
    assert_refused(message, lambda positions: ROPE_INPUT(x, *tables(2, 3), positions, interleaved=False), positions)
    assert_refused(message, lambda positions: ROPE_TABLES(x, x, positions, shape=(2, 3), interleaved=False), positions)


@pytest.mark.parametrize(
    ("table", "positions", "message"),
    [
        ((3, 5), None, "cos has shape .* R at most 4"),
        ((2, 4), None, "cos has shape .* each of the 3 tokens"),
        ((3, 4), [0, 1, 3], "positions holds 3"),
        ((3, 4), [0, 1], "positions has shape"),
    ],
)
def test_bad_arguments(table, positions, message):
    with pytest.raises(ValueError, match=message):
        nk.rope(np.zeros((1, 1, 3, 8)), *tables(*table), positions=positions)
