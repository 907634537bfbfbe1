"""The words that the compiler adds to Numba."""

import math
from dataclasses import dataclass

import pytest
from numba import cuda

from numbakern.base.dtypes import FLOAT32
from numbakern.base.errors import CompileError
from numbakern.compiler.frontend import compile_kernel
from numbakern.compiler.language import Static, architecture, device, f32, instruction, part, registers, unrolled
from numbakern.compiler.parameters import Address
from numbakern.tiles.elements import Elements

single = Elements(FLOAT32)


def test_every_marked_loop_is_unrolled_whatever_its_size_and_place():
    @device
    def heavy(values, address):
        for j in unrolled(8):
            values[0] = math.erf(values[0]) + single.read(address + 4 * j)

    @cuda.jit
    def kernel(address: Address):
        values = registers(16, f32)
        for i in unrolled(16):
            values[i] = single.read(address + 4 * i)
        for i in unrolled(16):
            if address > i:
                heavy(part(values, i), address + 64 * i)
        for i in unrolled(16):
            single.write(address + 4 * i, values[i])

    binary = compile_kernel(kernel, "sm_80")
    assert binary.ptx.count("ld.global") == 16 + 16 * 8 and binary.resources.stack_bytes == 0


def test_only_the_branches_that_constants_allow_are_compiled():
    newer = instruction("fence.proxy.async;")

    @dataclass(frozen=True)
    class Choice(Static):
        width: int

        @device
        def run(self):
            if self.width * 2 > 8:
                self.missing()
            if architecture() >= 90:
                newer()

    choice = Choice(4)

    @cuda.jit
    def kernel():
        choice.run()

    assert ["fence.proxy" in compile_kernel(kernel, target).ptx for target in ("sm_90a", "sm_75")] == [True, False]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda address: address.missing, "Unknown attribute 'missing'"),
        (lambda address: single.read(address, 4), "Elements.read takes 2 arguments, not 3"),
        (lambda address: single.read(address=address), "Elements.read takes no keywords"),
        (lambda address: registers(address, f32), "must be known when compiling"),
    ],
)
def test_a_mistake_in_a_device_function_is_reported_with_its_line(mistake, message):
    helper = device(mistake)

    @cuda.jit
    def kernel(address: Address):
        helper(address)

    with pytest.raises(CompileError, match=message) as caught:
        compile_kernel(kernel, "sm_80")
    assert f"line {mistake.__code__.co_firstlineno}\n" in str(caught.value)


def test_a_thread_ends_where_a_nested_device_function_raises():
    @device
    def check(address):
        if address == 0:
            raise ValueError

    outer = device(lambda address: check(address))

    @cuda.jit
    def kernel(address: Address):
        outer(address)
        single.write(address, f32(1))

    ptx = compile_kernel(kernel, "sm_80").ptx
    assert ptx.index("bra") < ptx.index("st.global")
