"""Faults that any op could have. `make test` checks the shared path and the definitions, and `test-all` the kernels."""

import inspect
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import numbakern as nk
from tests.hardening import layouts
from tests.hardening.catalogue import BY_NAME, SIZES, each_op, has_out, leaves, mapped, resident, same_bits, sized

pytestmark = pytest.mark.targets("numpy", exhaustive=["sm_90"])
F16 = np.float16


def compiling(*values):
    return [pytest.param(value, marks=pytest.mark.compiles) for value in values]


def test_the_catalogue_has_every_public_op():
    functions = {name: getattr(nk, name) for name in nk.__all__ if inspect.isfunction(getattr(nk, name))}
    ops = {name for name, function in functions.items() if "out" in inspect.signature(function).parameters}
    assert ops | {"elementwise"} <= set(BY_NAME)


@each_op()
def test_host_arrays_give_numpy_and_are_left_alone(backend, op):
    arrays = op.inputs(F16)
    for name, x in arrays.items():
        x.flags.writeable = name.endswith("_cache")
    result = op(arrays)
    assert all(type(x) is np.ndarray for x in leaves(result))
    assert leaves(result)[0].shape == tuple(sized()[axis] for axis in op.result)
    op.assert_close(result, op.oracle(op.inputs(F16)), F16)
    there = op(resident(op.inputs(F16)))
    assert all(type(x) is nk.Array for x in leaves(there)) and same_bits(there, result)


@each_op()
@pytest.mark.parametrize("dtype", compiling("bfloat16", "float32", "float64"))
def test_no_precision_is_lost_unasked(backend, op, dtype):
    op.assert_close(op(op.inputs(dtype)), op.oracle(op.inputs(dtype)), dtype)


@each_op()
@pytest.mark.parametrize("layout", compiling("misaligned", "padded", "stepped", "reversed", "transposed"))
def test_inputs_of_any_strides_and_odd_sizes_with_poison_beside_them(backend, op, layout):
    arrays = op.inputs(F16, D=20, E=12)
    op.assert_close(op({name: layouts.placed(x, layout) for name, x in arrays.items()}), op.oracle(arrays), F16)


@each_op(lambda op: has_out(op) and "B" in op.axes)
@pytest.mark.compiles
def test_broadcast_and_big_endian_inputs(backend, op):
    arrays = {name: x.astype(x.dtype.newbyteorder(">")) for name, x in op.inputs(F16).items()}
    arrays = {name: np.broadcast_to(x[:1], x.shape) for name, x in arrays.items()}
    op.assert_close(
        op(arrays), op.oracle({name: x.astype(x.dtype.newbyteorder("=")) for name, x in arrays.items()}), F16
    )


@each_op(has_out)
@pytest.mark.parametrize("layout", ["padded", *compiling("misaligned", "stepped", "reversed", "transposed")])
def test_out_of_any_strides_is_filled_and_nothing_beside_it(backend, op, layout):
    arrays = resident(op.inputs(F16))
    want, memories = mapped(nk.asnumpy, op(arrays)), []

    def make_out(x):
        memories.append(nk.asarray(layouts.memory_for(np.full_like(x, layouts.poison(x.dtype)), layout)))
        return layouts.view(memories[-1], x.shape, layout)

    out = mapped(make_out, want)
    assert all(got is given for got, given in zip(leaves(op(arrays, out=out)), leaves(out), strict=True))
    assert same_bits(tuple(memories), tuple(layouts.memory_for(x, layout) for x in leaves(want)))


@each_op(has_out)
def test_out_may_overlap_any_input(backend, op):
    """It starts at the input's first byte, or a little after it."""
    want = op(op.inputs(F16))
    first, rest = leaves(want)[0], leaves(want)[1:]
    for name, x in op.inputs(F16).items():
        for start in (0, 16):
            memory = np.zeros(max(x.nbytes, first.nbytes) + start, np.uint8)
            memory[: x.nbytes] = x.reshape(-1).view(np.uint8)
            memory, arrays = nk.asarray(memory), resident(op.inputs(F16))
            arrays[name] = memory[: x.nbytes].view(x.dtype).reshape(x.shape)
            outs = iter(
                [memory[start:][: first.nbytes].view(first.dtype).reshape(first.shape), *map(np.empty_like, rest)]
            )
            if op.name == "quantize":  # its parts lie together
                outs = map(nk.asarray, outs)
            assert same_bits(op(arrays, out=mapped(lambda _, outs=outs: next(outs), want)), want), (name, start)


@each_op()
@pytest.mark.parametrize("axis", "BHT")
def test_empty_input(backend, op, axis):
    arrays = op.inputs(F16, **{axis: 0})
    result = op(resident(arrays))
    assert leaves(result)[0].shape == tuple(sized(**{axis: 0})[letter] for letter in op.result)
    op.assert_close(result, op.oracle(arrays), F16)


@each_op(lambda op: op.name not in ("dequantize", "cumprod", "linear_recurrence"))
def test_half_intermediates_do_not_overflow(backend, op):
    """The first operand's squares are far beyond float16, and most true results are not."""
    arrays = op.inputs(F16)
    arrays[op.first] = arrays[op.first] * F16(2000)
    for got, want in zip(leaves(op(arrays)), leaves(op.oracle(arrays)), strict=True):
        assert np.isfinite(got[np.abs(want) < 50000]).all()


@each_op()
def test_threads_call_at_once_with_their_own_arguments(backend, op):
    def work(seed):
        with nk.options(backend=backend):
            return op(op.inputs(F16, seed))

    with ThreadPoolExecutor(8) as pool:
        assert same_bits(tuple(pool.map(work, range(8))), tuple(map(work, range(8))))


@pytest.mark.targets("numpy", "sm_90", gpu=False)
@each_op()
def test_each_bad_argument_is_named_before_anything_is_written(backend, op):
    def refused(name, value, **keywords):
        arrays = op.inputs(F16) | {name: value}
        with nk.options(backend="numpy"):
            out = mapped(lambda x: np.full_like(x, 7), op(op.inputs(F16))) if has_out(op) else None
        with pytest.raises((TypeError, ValueError)) as error:
            op(arrays, out=out, **keywords)
        assert all((x == 7).all() for x in leaves(out)) if has_out(op) else name == "k_cache" or untouched(arrays)
        return str(error.value)

    def untouched(arrays):
        return same_bits(arrays["k_cache"], op.inputs(F16)["k_cache"])

    with nk.options(backend="emulator:sm_75"):
        elsewhere = resident(op.inputs(F16))
    for name, x in op.inputs(F16).items():
        called = rf"(arrays|operands)\[{'xy'.index(name)}\]" if op.name in ("concatenate", "einsum") else name
        for value in (np.full(x.shape, "1"), x.astype(object), [[1.0], [1.0, 2.0]], elsewhere[name]):
            assert re.search(rf"(^|\W){called}\W", refused(name, value))
    assert "stream is 'fast'" in refused(op.first, op.inputs(F16)[op.first], stream="fast")


@each_op(has_out)
def test_a_bad_out_is_refused(backend, op):
    arrays = op.inputs(F16)
    want = op(arrays)
    with pytest.raises(ValueError, match=r"out.* is read-only"):
        op(arrays, out=mapped(lambda x: np.broadcast_to(x, x.shape), want))
    with pytest.raises(ValueError, match=r"^out.*expected"):
        op(arrays, out=mapped(lambda x: x[1:].copy(), want))


INDICES = [(op, name) for op in BY_NAME.values() for name, x in op.inputs(F16).items() if x.dtype == np.int32]


@pytest.mark.parametrize(("op", "name"), INDICES, ids=str)
@pytest.mark.parametrize("value", [2**31 - 1, -(2**31), SIZES["B"] * SIZES["D"]])
def test_an_index_out_of_range(backend, op, name, value):
    """It is an error wherever it lies. The emulator, or compute-sanitizer, would also see a stray access."""
    arrays = op.inputs(F16)
    arrays[name][...] = value
    if op.name == "append_kv" and value < 0:  # which skips the sequence
        before = arrays["k_cache"].copy(), arrays["v_cache"].copy()
        assert same_bits(op(arrays), before) and same_bits(op(resident(arrays)), before)
        return
    with pytest.raises(ValueError, match=name):
        op(arrays)
    with pytest.raises(ValueError, match=name):
        op(resident(arrays))
        nk.synchronize()
