"""The words that the compiler adds to Numba."""

import math
from dataclasses import dataclass

from numba import cuda

from numbakern.base.dtypes import FLOAT32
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
