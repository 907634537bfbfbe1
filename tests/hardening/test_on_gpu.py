"""Every op at large sizes, on streams, in graphs and on PyTorch's tensors. Most reuse the kernels of one small call."""

import functools

import numpy as np
import pytest

import numbakern as nk
from numbakern.bench.peers import to_torch
from numbakern.runtime.cuda import driver
from tests.hardening.catalogue import SIZES, each_op, has_out, leaves, mapped, resident, same_bits

pytestmark = pytest.mark.gpu
F16 = np.float16
DELAY = 20_000_000  # cycles
FAR = 2**31
"""Bytes between rows: 2³⁰ float16 elements."""


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture(scope="module", autouse=True)
def _leave_memory_to_other_processes():
    yield
    with nk.options(backend="cuda"):
        nk.release_memory()


def usual_result(op):
    """It also loads the kernels, so that no compile hides a missing wait."""
    return mapped(nk.asnumpy, op(resident(op.inputs(F16))))


def tensors(torch, arrays):
    return {name: to_torch(nk.asarray(x)).clone() for name, x in arrays.items()}


@each_op()
def test_tensors_are_read_as_they_are_or_refused(torch, op):
    given = tensors(torch, op.inputs(F16))
    assert same_bits(op(given), usual_result(op))
    for name, tensor in given.items():
        if tensor.is_floating_point():
            with pytest.raises(ValueError, match=r"requires a gradient.*numbakern\.torch"):
                op(given | {name: tensor.clone().requires_grad_()})


@each_op()
def test_the_callers_stream_is_used_and_dropped_inputs_outlive_the_call(torch, op):
    want, values, side = usual_result(op), tensors(torch, op.inputs(F16)), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        given = {name: torch.zeros_like(tensor) for name, tensor in values.items()}
        torch.cuda._sleep(DELAY)
        for name, tensor in values.items():
            given[name].copy_(tensor)
        first = op(given, stream=side)
        torch.cuda._sleep(DELAY)
    second = op(resident(op.inputs(F16)), stream=side)
    successors = [resident(op.inputs(F16, seed)) for seed in (1, 2)]  # the pool would give them the same memory
    side.synchronize()
    assert same_bits(first, want) and same_bits(second, want) and successors


@each_op()
def test_a_graph_replays_it(op):
    replay = nk.capture(op, resident(op.inputs(F16, seed=1)))
    assert same_bits(replay(resident(op.inputs(F16))), usual_result(op))


@each_op()
def test_it_runs_where_its_arrays_are(op):
    if driver.count() < 2:
        pytest.skip("it needs two GPUs")
    there = {name: nk.asarray(x, device=1) for name, x in op.inputs(F16).items()}
    result = op(there)
    assert {x.device for x in leaves(result)} == {1} and driver.current_index() == 0
    assert same_bits(result, usual_result(op))
    if len(there) > 1:
        with pytest.raises(ValueError, match="expected it on cuda:"):
            op(there | {op.first: nk.asarray(op.inputs(F16)[op.first])})


@pytest.fixture
def far_rows():
    """Its third row starts 2³² bytes after its first."""
    room = 1 << 20
    return nk.empty(2 * FAR + room, np.uint8)._derive(0, (3, room), (FAR, 1), np.dtype(np.uint8))


@each_op(lambda op: "B" in op.axes)
def test_offsets_beyond_32_bits(op, far_rows):
    arrays, start = resident(op.inputs(F16)), 0

    def spread(x):
        nonlocal start
        start += 1 << 16
        moved = far_rows[:, start : start + x.nbytes // 3].view(x.dtype).reshape(x.shape)
        assert moved.strides[0] == FAR
        moved[...] = x
        return moved

    want = op.oracle(op.inputs(F16))
    arrays |= {name: spread(x) for name, x in arrays.items() if op.arrays[name].axes[0] == "B"}
    op.assert_close(result := op(arrays), want, F16)
    if has_out(op) and op.result[0] == "B":
        assert same_bits(op(arrays, out=mapped(lambda x: spread(np.zeros_like(x)), result)), result)


def repeated(op, axis, times, **changes):
    """A small call repeated along an axis, and the first result that it must have."""

    def repeat(x, axes):
        tiles = [times if letter == axis or (letter, axis) == ("N", "B") else 1 for letter in axes]
        return np.tile(x, tiles)

    small = op.inputs(F16, **changes)
    arrays = {name: repeat(x, op.arrays[name].axes) for name, x in small.items()}
    if axis == "B":
        borders = np.arange(SIZES["B"] * times + 1, dtype=np.int32) * np.int32(changes["T"])
        arrays |= {name: borders for name, arg in op.arrays.items() if arg.axes == "M"}
    return arrays, repeat(leaves(op.oracle(small))[0].astype(np.float32), op.result)


def check_many(op, axis, **changes):
    arrays, want = repeated(op, axis, 65536 // SIZES[axis] + 1, T=2, S=4, D=8, E=8, **changes)
    got = nk.asnumpy(leaves(op(resident(arrays)))[0])
    op.assert_close(got, want, F16)


@pytest.mark.exhaustive
@each_op()
def test_more_than_65535_rows(op):
    check_many(op, "B", H=1)


@pytest.mark.exhaustive
@each_op(lambda op: "H" in op.axes)
def test_more_than_65535_heads(op):
    check_many(op, "H", B=1, P=1, Z=2)


@pytest.mark.exhaustive
@each_op()
def test_the_same_bits_twenty_times(op):
    """Few rows and long sums, which is where work is split between blocks."""
    long = {"T": 2048, "S": 4096, "W": 512, "D": 64} if "H" in op.axes or op.keeps_state else {"T": 16, "D": 8192}
    call = functools.partial(op, resident(op.inputs(F16, B=1, E=64, **long)))
    first = mapped(nk.asnumpy, call())
    assert all(same_bits(call(), first) for _ in range(20))


def test_running_out_of_memory_is_survived():
    column = nk.zeros((1 << 19, 1), F16)
    with pytest.raises(nk.DeviceError, match=r"out of memory.*smaller pieces"):
        column + column.T
    assert nk.asnumpy(column + 1).min() == 1
