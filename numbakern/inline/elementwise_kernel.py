"""The kernel of every elementwise op: `outputs[i] = function(*inputs[i])`, for contiguous outputs.

A thread computes vectors of `vec_size` consecutive elements, which is 16 bytes of the widest array. The inputs are
strided and broadcast, as with PyTorch's TensorIterator, and how each is loaded (its `Access`) is compiled in.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
from numba import cuda

from numbakern.base import dtypes
from numbakern.base.dtypes import DType
from numbakern.compiler.language import Registers, Static, device, i64, part, registers, reinterpret, u32, u64, unrolled
from numbakern.compiler.parameters import I64, Tensor
from numbakern.inline.plans import THREADS, Access, ElementwiseConfig, FastDivmod, Source
from numbakern.ptx.arithmetic import divide_wide
from numbakern.tiles.elements import Elements, fill


@device
def _address_32(tensor: Tensor, axes: tuple[FastDivmod, ...], position: int) -> int:
    """The address of an element. Operands share the divisions, which are multiplications here."""
    address, strides = tensor
    rest = u32(position)
    for i in unrolled(len(axes) - 1):
        axis = axes[len(axes) - 1 - i]
        quotient = u32(u64(rest) * u64(axis.multiplier) >> u64(axis.shift))
        address += i64(u32(rest - quotient * u32(axis.divisor))) * strides[len(axes) - 1 - i]
        rest = quotient
    return address + i64(rest) * strides[0]


@device
def _address_64(tensor: Tensor, axes: tuple[FastDivmod, ...], position: int) -> int:
    address, strides = tensor
    for i in unrolled(len(axes) - 1):
        position, index = divide_wide(position, axes[len(axes) - 1 - i].divisor)
        address += index * strides[len(axes) - 1 - i]
    return address + position * strides[0]


@dataclass(frozen=True)
class Operands(Static):
    """The operands from number `index` on: the first of them, and then the `rest`.

    A vector of each lies in `words`, raw as in memory, so that every load is in flight before any is waited for.
    """

    sources: tuple[Source, ...]
    vec_size: int
    narrow: bool
    index: int = 0

    @property
    def words(self) -> int:
        return self._own_words + (self._rest.words if self._more else 0)

    @device
    def fetch(self, words: Registers, tensors: Any, axes: Any, first: int, last: int, full: bool) -> None:
        """Read the vector from position `first`. Unless it is `full`, positions past `last` repeat that one."""
        tensor = tensors[self.index]
        if self._constant:  # its 16 bytes travel as the address and the last stride
            reinterpret(words, i64)[0], reinterpret(words, i64)[1] = tensor.address, tensor.strides[-1]
        elif self._repeated:
            self._one.fetch(words, self._address_of(tensor, axes, min(first, last)))
        elif self._vectorized and full:
            self._vec.fetch(
                words, tensor.address + first * self._one.size if self._dense else self._address_of(tensor, axes, first)
            )
        else:
            for i in unrolled(self.vec_size):
                address = self._address_of(tensor, axes, first + i if full else min(first + i, last))
                if self._gives_address:
                    reinterpret(words, i64)[i] = address
                else:
                    self._one.fetch(part(reinterpret(words, np.uint8), i * self._one.size), address)
        if self._more:
            self._rest.fetch(part(words, self._own_words), tensors, axes, first, last, full)

    @device
    def values(self, words: Registers, i: int) -> Any:
        """The function's arguments for element `i` of the vector."""
        values = registers(self._vec.count, self._vec.value)
        self._vec.unpack(values, words)
        value = self._given(values[i if self._vec.count > 1 else 0])
        if self._more:
            return (value,) + self._rest.values(part(words, self._own_words), i)  # noqa: RUF005
        return (value,)

    @property
    def _more(self) -> bool:
        return self.index + 1 < len(self.sources)

    @property
    def _rest(self) -> "Operands":
        return Operands(self.sources, self.vec_size, self.narrow, self.index + 1)

    @property
    def _own_words(self) -> int:
        return max(self._vec.words, 4)

    @property
    def _one(self) -> Elements:
        return Elements(self.sources[self.index].stored)

    @property
    def _vec(self) -> Elements:
        return Elements(self._one.dtype, 1 if self._constant or self._repeated else self.vec_size)

    @property
    def _given(self) -> Any:
        return dtypes.computed_as(self.sources[self.index].given).type

    @property
    def _address_of(self) -> Callable[[Tensor, Any, int], int]:
        return _address_32 if self.narrow else _address_64

    @property
    def _constant(self) -> bool:
        return self.sources[self.index].access is Access.CONSTANT

    @property
    def _repeated(self) -> bool:
        return self.sources[self.index].access is Access.REPEATED

    @property
    def _gives_address(self) -> bool:
        return self.sources[self.index].access is Access.ADDRESS

    @property
    def _dense(self) -> bool:
        return self.sources[self.index].access is Access.DENSE

    @property
    def _vectorized(self) -> bool:
        return self._dense or self.sources[self.index].access is Access.ROW


@dataclass(frozen=True)
class Results(Static):
    """The results from number `index` on. A vector of each lies in `words`, as values."""

    dtypes: tuple[DType, ...]
    vec_size: int
    index: int = 0

    @property
    def words(self) -> int:
        return self._own_words * (len(self.dtypes) - self.index)

    @device
    def keep(self, words: Registers, i: int, returned: Any) -> None:
        """Keep what the function returned for element `i` of the vector."""
        if self._several:
            reinterpret(words, self._vec.value)[i] = self._cast(returned[self.index])
        else:
            reinterpret(words, self._vec.value)[i] = self._cast(returned)
        if self._more:
            self._rest.keep(part(words, self._own_words), i, returned)

    @device
    def store(self, words: Registers, addresses: Any, first: int, last: int) -> None:
        values, address = reinterpret(words, self._vec.value), addresses[self.index] + first * self._one.size
        if first + self.vec_size - 1 <= last:
            self._vec.store(address, values)
        else:
            for i in unrolled(self.vec_size - 1):
                if first + i <= last:
                    self._one.store(address + i * self._one.size, part(values, i))
        if self._more:
            self._rest.store(part(words, self._own_words), addresses, first, last)

    @property
    def _several(self) -> bool:
        return len(self.dtypes) > 1

    @property
    def _more(self) -> bool:
        return self.index + 1 < len(self.dtypes)

    @property
    def _rest(self) -> "Results":
        return Results(self.dtypes, self.vec_size, self.index + 1)

    @property
    def _own_words(self) -> int:
        return 8  # 16 bytes of a half type, as float32

    @property
    def _one(self) -> Elements:
        return Elements(self.dtypes[self.index])

    @property
    def _vec(self) -> Elements:
        return Elements(self.dtypes[self.index], self.vec_size)

    @property
    def _cast(self) -> Any:
        return dtypes.computed_as(self.dtypes[self.index]).type


def elementwise_kernel(
    config: ElementwiseConfig, function: Callable[..., Any], check: Callable[..., None] | None = None
) -> Any:
    """The kernel that applies a device function, which returns a value, or a tuple with one for each result.

    `check` takes the same arguments, and may report a fault. It runs last, so that its branch delays no load or store.
    """
    has_check, check = check is not None, check or function
    vec_size, unroll = config.vec_size, config.unroll
    operands = Operands(config.sources, vec_size, config.rank > 1 and not config.wide)
    results, words = Results(config.results, vec_size), operands.words
    output_types, axis_types = ("q",) * len(config.results), (FastDivmod,) * config.rank
    input_types = (Annotated[Tensor, config.rank],) * len(config.sources)

    @cuda.jit(launch_bounds=THREADS)
    def elementwise(
        outputs: Annotated[tuple[int, ...], output_types],
        inputs: Annotated[tuple[Tensor, ...], input_types],
        axes: Annotated[tuple[FastDivmod, ...], axis_types],
        size: I64,
    ) -> None:
        first, last = (cuda.blockIdx.x * (THREADS * unroll) + cuda.threadIdx.x) * vec_size, size - 1
        if first > last:
            return

        # Load. There are two calls, so that the usual one is straight code once `full` is a constant
        loaded, computed = registers(unroll * words, u32), registers(results.words, u32)
        fill(loaded, unroll * words, 0)
        if first + ((unroll - 1) * THREADS + 1) * vec_size <= size:
            for v in unrolled(unroll):
                operands.fetch(part(loaded, v * words), inputs, axes, first + v * THREADS * vec_size, last, True)
        else:
            for v in unrolled(unroll):
                operands.fetch(part(loaded, v * words), inputs, axes, first + v * THREADS * vec_size, last, False)

        # Compute and store
        for v in unrolled(unroll):
            for i in unrolled(vec_size):
                results.keep(computed, i, function(*operands.values(part(loaded, v * words), i)))
            results.store(computed, outputs, first + v * THREADS * vec_size, last)

        # Report faults
        if has_check:
            for v in unrolled(unroll):
                for i in unrolled(vec_size):
                    check(*operands.values(part(loaded, v * words), i))

    return elementwise
