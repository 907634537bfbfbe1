"""The loops around users' functions on the CPU. Each is `code = run(words)`, where `words` is an array of int64.

Its first two receive the details of a fault, and the arguments follow. `code` is the largest of any call's. Loops
go on after a fault, so that LLVM can vectorize them.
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
from numbakern.compiler.user.values import BIT, BYTE, INT32, INT64, POINTER, here

_STRETCH = 1024
"""A scan adds up this many steps before it adds them to the rest, so that rounding errors grow slowly."""
_MOST_FLAGS = 4
"""So few faults each get a flag of one byte. A 32-bit code would leave room for only 8 narrow elements in a vector."""


class _Entry:
    def __init__(self, target: Cpu, stops: bool = False) -> None:
        """It `stops` at the first fault, where there is nothing to vectorize."""
        self._stops = stops
        for function in target.module.functions:
            function.linkage = "internal" if function.blocks else function.linkage
        function = ir.Function(target.module, ir.FunctionType(INT32, [INT64.as_pointer()]), "run")
        here.builder = self.builder = ir.IRBuilder(function.append_basic_block())
        here.target, self.details, self._taken = target, function.args[0], 2
        self._worst = cgutils.alloca_once_value(self.builder, INT32(0))
        flagged = sorted(target.codes) if len(target.codes) <= _MOST_FLAGS else []
        self._flags = {code: cgutils.alloca_once_value(self.builder, BYTE(0)) for code in flagged}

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
        if self._stops:
            with builder.if_then(builder.icmp_unsigned("!=", code, INT32(0)), likely=False):
                builder.ret(code)
        for known, flag in self._flags.items():
            found = builder.zext(builder.icmp_unsigned("==", code, INT32(known)), BYTE)
            builder.store(builder.or_(builder.load(flag), found), flag)
        if not self._flags:
            worst = builder.load(self._worst)
            builder.store(builder.select(builder.icmp_unsigned(">", code, worst), code, worst), self._worst)

    def call(self, function: entries.ScalarFunction, values: Sequence[Any]) -> list[Any]:
        code, results = function.call(self.builder, values, self.details)
        self.note(code)
        return results

    def finish(self) -> tuple[str, bool, int]:
        """The module's text, and whether it has atomics."""
        builder = self.builder
        worst = builder.load(self._worst)
        for known, flag in self._flags.items():
            worst = builder.select(builder.trunc(builder.load(flag), BIT), INT32(known), worst)
        builder.ret(worst)
        return str(self.builder.module), here.target.atomics, here.target.written


def elementwise(signature: Signature, rank: int, steps: tuple[int | None, ...]) -> tuple[str, bool, int]:
    """Takes a shape, and then the address and strides of each input and result.

    `steps` has the last stride of each in elements, where it is 0 or 1.
    """
    target = Cpu()
    function, entry = entries.ScalarFunction(signature, target), _Entry(target)
    inputs, results = entries.flat_dtypes(signature.inputs), list(map(np.dtype, signature.results))
    builder, shape = entry.builder, entry.words(rank)
    addresses, strides = map(list, zip(*((*entry.addresses(1), entry.words(rank)) for _ in steps), strict=True))
    for own, step, dtype in zip(strides, steps, inputs + results, strict=True):
        own[-1] = own[-1] if step is None else INT64(step * dtype.itemsize)
    with contextlib.ExitStack() as loops:
        for axis, length in enumerate(shape):
            if axis == rank - 1:  # what a row shares is read before its loop
                shared = entry.read(addresses[: len(inputs)], INT64(0), inputs)
            i = loops.enter_context(entry.loop(length))
            moves = zip(addresses, strides, strict=True)
            addresses = [builder.gep(address, [builder.mul(i, own[axis])], inbounds=True) for address, own in moves]
        read = zip(steps, shared, entry.read(addresses[: len(inputs)], INT64(0), inputs), strict=False)
        values = [one if step == 0 else each for step, one, each in read]
        entry.write(entry.call(function, values), addresses[len(inputs) :], INT64(0), results)
    return entry.finish()


def scan(signature: Signature, single_line: bool) -> tuple[str, bool, int]:
    """Takes a shape (sets, steps, lines), and the addresses of each component: inputs, results, and a row of room."""
    target = Cpu()
    function, entry = entries.ScalarFunction(signature, target), _Entry(target, stops=single_line)
    builder, dtypes = entry.builder, list(map(np.dtype, signature.results))
    (sets, steps, lines), (sources, outputs, room) = entry.words(3), (entry.addresses(len(dtypes)) for _ in range(3))
    if single_line:  # then its running value stays in registers
        lines = INT64(1)
        room = [builder.bitcast(cgutils.alloca_once(builder, ir.ArrayType(INT64, 2)), POINTER) for _ in dtypes]

    def rows(start: Any, stop: Any, first: Any, before: Any) -> None:
        """Scan a stretch, and put it after the results in the row `before`, if there is one."""
        for low, high in ((start, builder.add(start, INT64(1))), (builder.add(start, INT64(1)), stop)):
            with entry.loop(high, low) as step, entry.loop(lines) as line:
                place = builder.add(builder.mul(builder.add(first, step), lines), line)
                values = entry.read(sources, place, dtypes)
                if low is not start:
                    values = entry.call(function, entry.read(room, line, dtypes) + values)
                entry.write(values, room, line, dtypes)
                if before is not None:
                    earlier = entry.read(outputs, builder.add(builder.mul(before, lines), line), dtypes)
                    values = entry.call(function, earlier + values)
                entry.write(values, outputs, place, dtypes)

    def end_of(start: Any) -> Any:
        stop = builder.add(start, INT64(_STRETCH))
        return builder.select(builder.icmp_signed("<", stop, steps), stop, steps)

    # Integers are exact, and the total of a stretch might not fit where the running one does.
    rounds = any(dtype.kind in "fc" for dtype in dtypes) and not (target.faults and any(x.kind in "iu" for x in dtypes))
    with entry.loop(sets) as outer:
        first = builder.mul(outer, steps)
        rows(INT64(0), end_of(INT64(0)) if rounds else steps, first, None)
        if rounds:
            with cgutils.for_range_slice(builder, INT64(_STRETCH), steps, INT64(_STRETCH)) as (start, _):
                rows(start, end_of(start), first, builder.add(first, builder.sub(start, INT64(1))))
    return entry.finish()


def parallel_for(function: UserFunction, kinds: Sequence[Any]) -> tuple[str, bool, int]:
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


def reassociated(function: UserFunction, kinds: Sequence[Any]) -> tuple[str, bool, int]:
    """`parallel_for`, where LLVM may reorder sums of floats so as to vectorize them."""
    text, atomics, written = parallel_for(function, kinds)
    return text.replace(" = fadd ", " = fadd reassoc "), atomics, written


def transpose(itemsize: int, side: int) -> tuple[str, bool, int]:
    """Takes the source's rows and columns, in squares of `side`, and the address and pitch of it and of the target.

    A square's rows are vectors. Each round interleaves its two halves, as a perfect shuffle does, and log₂ `side` of
    them transpose it.
    """
    target = Cpu()
    target.module, target.codes, target.atomics = ir.Module(), set(), False
    entry, vector = _Entry(target), ir.VectorType(ir.IntType(8 * itemsize), side)
    builder, (rows, columns), (source, destination) = entry.builder, entry.words(2), (entry.words(2) for _ in range(2))
    halves = [[half + i // 2 + i % 2 * side for i in range(side)] for half in (0, side // 2)]
    masks = [ir.Constant(ir.VectorType(INT32, side), half) for half in halves]

    def addresses(matrix: list[Any], row: Any, column: Any) -> list[Any]:
        start, pitch = builder.add(matrix[0], builder.mul(column, INT64(side * itemsize))), matrix[1]
        lines = (builder.add(builder.mul(row, INT64(side)), INT64(i)) for i in range(side))
        return [builder.inttoptr(builder.add(start, builder.mul(line, pitch)), vector.as_pointer()) for line in lines]

    with entry.loop(columns) as column, entry.loop(rows) as row:
        square = [builder.load(address, align=1) for address in addresses(source, row, column)]
        for _ in range(side.bit_length() - 1):
            square = [builder.shuffle_vector(*square[i :: side // 2], mask) for i in range(side // 2) for mask in masks]
        for value, address in zip(square, addresses(destination, column, row), strict=True):
            builder.store(value, address, align=1)
    return entry.finish()
