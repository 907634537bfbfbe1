"""`QuantizedArray`: a scheme, and the arrays that hold its codes and scales."""

import math
from collections.abc import Callable
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from numbakern.base.dtypes import INT32, UINT8, require_dtype
from numbakern.base.integers import as_shape
from numbakern.call import creation
from numbakern.quantization import gguf_blocks, gptq
from numbakern.quantization.formats import SYMMETRIC, Format, GroupSize, format_named
from numbakern.quantization.scheme import Parts, Scheme, scheme_for
from numbakern.runtime.array import Array
from numbakern.runtime.importing import adopt


class QuantizedArray:
    """An array in a low-bit format, on the host or on the GPU. `nk.quantize` makes one, and `nk.asarray` moves it.

    The constructor wraps parts that were made elsewhere, with no copy. docs/quantization.md gives their shapes and
    dtypes.

    >>> q = nk.quantize(np.ones((4, 64), np.float32), "int8")
    >>> q.format, q.shape, q.codes.dtype
    ('int8', (4, 64), dtype('int8'))
    """

    __slots__ = ("__weakref__", "_column_order", "_parts", "_scheme")
    __module__ = "numbakern"

    _scheme: Scheme
    _parts: Parts
    _column_order: Any
    _rows: ClassVar[Callable[..., Any]]
    """rows.py supplies it, since indexing calls ops."""

    def __init__(
        self,
        format: str,
        shape: Any,
        codes: Any,
        scales: Any,
        zeros: Any = None,
        global_scale: Any = None,
        high_codes: Any = None,
        block_scales: Any = None,
        group_size: GroupSize | None = None,
        column_order: Any = None,
    ) -> None:
        described = format_named(format)
        if zeros is None:
            described = SYMMETRIC.get(format, described)
        given = Parts(codes, scales, zeros, global_scale, high_codes, block_scales)._asdict()
        self._parts = Parts(*(None if part is None else adopt(name, part) for name, part in given.items()))
        self._scheme = scheme_for(described, as_shape(shape), group_size, "the array")
        self._scheme.check(self._parts)
        self._column_order = None if column_order is None else as_column_order(column_order, self.shape[-1])

    @classmethod
    def _assemble(cls, scheme: Scheme, parts: Parts, column_order: Any = None) -> Self:
        """An array from parts that are known to fit."""
        self = object.__new__(cls)
        self._scheme, self._parts, self._column_order = scheme, parts, column_order
        return self

    @property
    def _arrays(self) -> tuple[Any, ...]:
        return *self._parts, self._column_order

    def _mapped(self, change: Callable[[Any], Any]) -> Self:
        *parts, order = (None if array is None else change(array) for array in self._arrays)
        return self._assemble(self._scheme, Parts(*parts), order)

    def _as_stored(self) -> Self:
        """The array whose columns are in the order of the codes."""
        return self._assemble(self._scheme, self._parts)

    @property
    def format(self) -> str:
        return self._scheme.format.name

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the values."""
        return self._scheme.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def group_size(self) -> GroupSize:
        """What shares a scale: a length, a (rows, columns) block, `"row"` or `"tensor"`."""
        return self._scheme.group_size

    @property
    def symmetric(self) -> bool:
        """Whether no zero points or minima are stored."""
        return self._parts.zeros is None

    @property
    def codes(self) -> Any:
        """The codes. Those of under 8 bits are packed along the last axis, low bits first."""
        return self._parts.codes

    @property
    def scales(self) -> Any:
        """Each group's scale."""
        return self._parts.scales

    @property
    def zeros(self) -> Any:
        """Each group's zero point or minimum, or None. Symmetric int4's are all 8, and take no room in the array."""
        format, scales = self._scheme.format, self.scales
        if format != SYMMETRIC.get(format.name):
            return self._parts.zeros
        if isinstance(scales, Array):
            return creation.full(scales.shape, format.bias, UINT8, device=scales.device)
        return np.full(scales.shape, format.bias, UINT8)

    @property
    def global_scale(self) -> Any:
        """nvfp4's float32 for each matrix, or None."""
        return self._parts.global_scale

    @property
    def high_codes(self) -> Any:
        """The top bits of codes of 3, 5 or 6 bits, packed as `codes` are, or None."""
        return self._parts.high_codes

    @property
    def block_scales(self) -> Any:
        """A K-quant's float16 factors for every 256 elements, or None."""
        return self._parts.block_scales

    @property
    def column_order(self) -> Any:
        """For GPTQ's activation order, the column that each of a row's codes stands for. Otherwise None."""
        return self._column_order

    @property
    def nbytes(self) -> int:
        """The bytes of all the parts."""
        return sum(array.nbytes for array in self._arrays if array is not None)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, key: Any) -> Self:
        """Entries of the first axis, still quantized, by an integer, a slice or an array of integers.

        >>> nk.quantize(np.ones((4, 64), np.float32), "int8")[1:3]
        QuantizedArray('int8', shape=(2, 64), group_size='row')
        """
        return self._rows(key)

    @classmethod
    def from_gptq(
        cls,
        qweight: Any,
        qzeros: Any,
        scales: Any,
        g_idx: Any = None,
        *,
        bits: int = 4,
        group_size: int | None = None,
        checkpoint_format: str = "gptq",
    ) -> Self:
        """A layer of a GPTQ checkpoint, of 2, 3, 4 or 8 bits, as an (N, K) weight on the host.

        `checkpoint_format` is that of its config: `"gptq"` stores each zero point less 1, and `"gptq_v2"` as it is.
        `group_size` is needed only where `g_idx` is absent and the shapes leave it in doubt.

        >>> qweight, qzeros = np.full((1, 8), 0x76543210, np.int32), np.zeros((1, 1), np.int32)
        >>> nk.dequantize(nk.QuantizedArray.from_gptq(qweight, qzeros, np.ones((1, 8), np.float16)))[0]
        array([-1.,  0.,  1.,  2.,  3.,  4.,  5.,  6.], dtype=float32)
        """
        arrays = _on_host(qweight=qweight, qzeros=qzeros, scales=scales)
        order = None if g_idx is None else _on_host(g_idx=g_idx)[0]
        return cls._assemble(
            *gptq.from_gptq(arrays[0], arrays[1], arrays[2], order, bits, group_size, checkpoint_format)
        )

    @classmethod
    def from_awq(cls, qweight: Any, qzeros: Any, scales: Any, *, group_size: int | None = None) -> Self:
        """A layer of an AWQ checkpoint of the version `gemm`, as an (N, K) weight on the host.

        >>> qweight, qzeros = np.full((8, 1), 0x76543210, np.int32), np.zeros((1, 1), np.int32)
        >>> nk.dequantize(nk.QuantizedArray.from_awq(qweight, qzeros, np.ones((1, 8), np.float16)))[:, 0]
        array([0., 4., 1., 5., 2., 6., 3., 7.], dtype=float32)
        """
        qweight, qzeros, scales = _on_host(qweight=qweight, qzeros=qzeros, scales=scales)
        return cls._assemble(*gptq.from_awq(qweight, qzeros, scales, group_size))

    @classmethod
    def from_gguf(cls, data: Any, format: str, shape: Any) -> Self:
        """Read GGUF's blocks, given as bytes or uint8. `shape` is in NumPy's order, the reverse of the file's.

        The bits are rearranged on the host. Blocks that were on the GPU give an array on that GPU.

        >>> block = np.float16(0.5).tobytes() + bytes(range(32))  # a scale and 32 codes
        >>> nk.dequantize(nk.QuantizedArray.from_gguf(block, "q8_0", (1, 32)))[0, :4]
        array([0. , 0.5, 1. , 1.5], dtype=float32)
        """
        scheme = scheme_for(_in_gguf(format_named(format), "format"), as_shape(shape), name="the array")
        given = np.frombuffer(data, np.uint8) if isinstance(data, bytes | bytearray) else adopt("data", data)
        require_dtype("data", given.dtype, (UINT8,))
        gguf_blocks.check(given.shape, scheme)
        result = cls._assemble(scheme, gguf_blocks.split(creation.asnumpy(given), scheme))
        return creation.asarray(result, device=given.device) if isinstance(given, Array) else result

    def to_gguf(self) -> NDArray[np.uint8]:
        """GGUF's blocks, on the host. The last axis holds the bytes of one row.

        >>> nk.quantize(np.ones((2, 64), np.float32), "q8_0").to_gguf().shape
        (2, 68)
        """
        _in_gguf(self._scheme.format, "the array's format")
        if self._column_order is not None:
            raise ValueError("the array has a column_order, which GGUF cannot hold")
        return gguf_blocks.join(self.to_host()._parts, self._scheme)

    def to_host(self) -> Self:
        """The same array with NumPy parts. This waits for the work that writes them.

        >>> nk.quantize(nk.ones((1, 4), np.float32), "int8").to_host().codes
        array([[127, 127, 127, 127]], dtype=int8)
        """
        return self._mapped(creation.asnumpy)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        raise TypeError(f"a QuantizedArray ({self._scheme}) is not a dense array; nk.dequantize gives its values")

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.format, self.shape, *self._parts, self.group_size, self._column_order)

    def __repr__(self) -> str:
        where = f", on {self.codes._storage.device}" if isinstance(self.codes, Array) else ""
        return f"QuantizedArray({self.format!r}, shape={self.shape}, group_size={self.group_size!r}{where})"


def as_column_order(given: Any, columns: int) -> Any:
    order = adopt("column_order", given)
    require_dtype("column_order", order.dtype, (INT32,))
    on_host = isinstance(order, np.ndarray)
    if order.shape != (columns,) or (on_host and not np.array_equal(np.sort(order), np.arange(columns))):
        raise ValueError(f"column_order has shape {order.shape}; expected each of the {columns} columns once")
    return order


def _on_host(**arrays: Any) -> list[NDArray[Any]]:
    return [creation.asnumpy(adopt(name, array)) for name, array in arrays.items()]


def _in_gguf(format: Format, name: str) -> Format:
    if format.name not in gguf_blocks.LAYOUTS:
        raise ValueError(f"{name} is {format.name!r}; expected one of GGUF's: {', '.join(gguf_blocks.LAYOUTS)}")
    return format


@creation.register_container(QuantizedArray)
def _move(x: QuantizedArray, dtype: Any, device: int | None, stream: Any) -> QuantizedArray:
    if dtype is not None:
        raise TypeError(f"dtype is {dtype!r}; expected None for a QuantizedArray. nk.dequantize gives its values")
    moved = x._mapped(lambda part: creation.asarray(part, device=device, stream=stream))
    return x if all(new is old for new, old in zip(moved._arrays, x._arrays, strict=True)) else moved
