"""The loops around users' functions on the CPU. Each is `code = run(words)`, where `words` is an array of int64.

Its first two receive the details of a fault, and the arguments follow. `code` is the largest of any call's. No loop
ends early, so LLVM can vectorize it.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba.cuda import cgutils

from numbakern.base.dtypes import DType
from numbakern.base.functions import Signature, UserFunction
from numbakern.compiler.user import entries
from numbakern.compiler.user.conversions import load, store
from numbakern.compiler.user.targets import Cpu
from numbakern.compiler.user.values import BIT, INT32, INT64, POINTER, here

_STRETCH = 1024
"""A scan adds up this many steps before it adds them to the rest, so that rounding errors grow slowly."""


class _Entry:
    def __init__(self, target: Cpu) -> None:
        for function in target.module.functions:
            function.linkage = "internal" if function.blocks else function.linkage
        function = ir.Function(target.module, ir.FunctionType(INT32, [INT64.as_pointer()]), "run")
        here.builder = self.builder = ir.IRBuilder(function.append_basic_block())
        here.target, self.details, self._taken = target, function.args[0], 2
        self._worst = cgutils.alloca_once_value(self.builder, INT32(0))

    def words(self, count: int) -> list[Any]:
        first, self._taken = self._taken, self._taken + count
        return [self.builder.load(self.builder.gep(self.details, [INT64(i)])) for i in range(first, self._taken)]

    def addresses(self, count: int) -> list[Any]:
        return [self.builder.inttoptr(word, POINTER) for word in self.words(count)]

    def at(self, address: Any, index: Any, dtype: DType) -> Any:
        return self.builder.gep(address, [self.builder.mul(index, INT64(dtype.itemsize))], inbounds=True)

    def read(self, addresses: Sequence[Any], index: Any, dtypes: Sequence[DType]) -> list[Any]:
        return [load(self.at(address, index, dtype), dtype) for address, dtype in zip(addresses, dtypes, strict=True)]

    def write(self, values: Sequence[Any], addresses: Sequence[Any], index: Any, dtypes: Sequence[DType]) -> None:
        for value, address, dtype in zip(values, addresses, dtypes, strict=True):
            store(value, self.at(address, index, dtype), dtype)

    @contextlib.contextmanager
    def loop(self, stop: Any, start: Any = None) -> Iterator[Any]:
        with cgutils.for_range(self.builder, stop, start) as loop:
            yield loop.index

    def note(self, code: Any) -> None:
        builder = self.builder
        worst = builder.load(self._worst)
        builder.store(builder.select(builder.icmp_unsigned(">", code, worst), code, worst), self._worst)

    def call(self, function: entries.ScalarFunction, values: Sequence[Any]) -> list[Any]:
        code, results = function.call(self.builder, values, self.details)
        self.note(code)
        return results

    def finish(self) -> tuple[str, bool]:
        """The module's text, and whether it has atomics."""
        self.builder.ret(self.builder.load(self._worst))
        return str(self.builder.module), here.target.atomics


def elementwise(signature: Signature, repeated: tuple[bool, ...]) -> tuple[str, bool]:
    """Takes the count, and the address of each input and result. All are contiguous, or one `repeated` element."""
    target = Cpu()
    function, entry = entries.ScalarFunction(signature, target), _Entry(target)
    inputs, results = entries.flat_dtypes(signature.inputs), list(map(np.dtype, signature.results))
    (count,), sources, outputs = entry.words(1), entry.addresses(len(inputs)), entry.addresses(len(results))
    constants = entry.read(sources, INT64(0), inputs)
    with entry.loop(count) as i:
        places = zip(constants, repeated, sources, inputs, strict=True)
        values = [one if same else entry.read([source], i, [dtype])[0] for one, same, source, dtype in places]
        entry.write(entry.call(function, values), outputs, i, results)
    return entry.finish()


def scan(signature: Signature, single_line: bool) -> tuple[str, bool]:
    """Takes a shape (sets, steps, lines), and the addresses of each component: inputs, results, and a row of room."""
    target = Cpu()
    function, entry = entries.ScalarFunction(signature, target), _Entry(target)
    builder, dtypes = entry.builder, list(map(np.dtype, signature.results))
    (sets, steps, lines), (sources, outputs, room) = entry.words(3), (entry.addresses(len(dtypes)) for _ in range(3))
    if single_line:  # then its running value stays in registers
        lines = INT64(1)
        room = [builder.bitcast(cgutils.alloca_once(builder, ir.ArrayType(INT64, 2)), POINTER) for _ in dtypes]
    with entry.loop(sets) as outer, entry.loop(steps) as step:
        row = builder.mul(builder.add(builder.mul(outer, steps), step), lines)
        within = builder.and_(step, INT64(_STRETCH - 1))
        before = builder.sub(row, builder.mul(builder.add(within, INT64(1)), lines))
        with entry.loop(lines) as line:
            values = entry.read(sources, builder.add(row, line), dtypes)
            with builder.if_else(builder.icmp_signed("==", within, INT64(0)), likely=False) as (first, later):
                with first:
                    entry.write(values, room, line, dtypes)
                with later:
                    entry.write(entry.call(function, entry.read(room, line, dtypes) + values), room, line, dtypes)
            running = entry.read(room, line, dtypes)
            with builder.if_else(builder.icmp_signed("<", step, INT64(_STRETCH))) as (first, later):
                with first:
                    entry.write(running, outputs, builder.add(row, line), dtypes)
                with later:
                    earlier = entry.read(outputs, builder.add(before, line), dtypes)
                    entry.write(entry.call(function, earlier + running), outputs, builder.add(row, line), dtypes)
    return entry.finish()


def parallel_for(function: UserFunction, kinds: Sequence[Any]) -> tuple[str, bool]:
    """Takes the parameters of `kinds`. Up to the shortest length that `i` indexes, `i` needs no check."""
    target = Cpu()
    body, entry = entries.body_function(function, kinds, target, loop=True), _Entry(target)
    builder, kinds = entry.builder, entries.parameter_types(kinds)
    count, *rest = parameters = list(map(builder.trunc, entry.words(len(kinds)), kinds))
    safe = count
    for length in (parameters[place] for place in sorted(target.lengths)):
        safe = builder.select(builder.icmp_signed("<", length, safe), length, safe)
    for start, stop, trusted in ((None, safe, 1), (safe, count, 0))[: 1 + bool(target.lengths)]:
        with entry.loop(stop, start) as i:
            entry.note(builder.call(body, [i, *rest, BIT(trusted), entry.details]))
    return entry.finish()
