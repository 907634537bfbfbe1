"""A case is one call of a public op, with descriptions in place of its arrays."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

import numbakern as nk
from numbakern.quantization.formats import FORMATS
from numbakern.quantization.gguf_blocks import blocks_shape
from numbakern.quantization.scheme import scheme_for

"""The elements and the bytes of a block, for the formats that can only be read."""


@dataclass(frozen=True)
class Random:
    """An array of uniform values."""

    shape: tuple[int, ...]
    dtype: Any = nk.bfloat16
    low: float = -1
    high: float = 1
    transposed: bool = False
    """Whether the op is given the transpose of this array."""

    def make(self, generator: np.random.Generator | None) -> Any:
        if generator is None:
            array = nk.empty(self.shape, self.dtype)
        else:
            array = nk.asarray(generator.uniform(self.low, self.high, self.shape).astype(self.dtype))
        return array.mT if self.transposed else array


@dataclass(frozen=True)
class Quantized:
    """A quantized matrix of random values."""

    format: str
    shape: tuple[int, ...]
    group_size: Any = None

    def make(self, generator: np.random.Generator | None) -> Any:
        if FORMATS[self.format].rule is None:
            blocks = blocks_shape(scheme_for(FORMATS[self.format], self.shape))
            # No float16 is large, infinite or NaN with these bits clear.
            data = np.random.default_rng(0).integers(0, 256, blocks, np.uint8) & 0xB7
            return nk.asarray(nk.QuantizedArray.from_gguf(data, self.format, self.shape))
        if generator is None:
            return nk.quantize(nk.empty(self.shape, np.float32), self.format, group_size=self.group_size)
        with nk.options(backend="numpy"):
            values = generator.uniform(-1, 1, self.shape).astype(np.float32)
            quantized = nk.quantize(values, self.format, group_size=self.group_size)
        return nk.asarray(quantized)


@dataclass(frozen=True)
class Case:
    name: str
    op: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)
    kernel: str | None = None
    """Forced on the call and on its pullback. The case is left out for a card on which it declines."""
    pullback: dict[str, Any] | None = None
    """If given, the call goes through `nk.vjp`, and these are the pullback's settings."""
    compiled_for: tuple[str, ...] = ("h100",)
    """It is planned for every card, and compiled for these."""
    large: bool = False
    """Too large to run on the emulator."""

    def prepare(self, *, data: bool) -> Callable[[], Any]:
        """Make the arguments on the current back end, and return the call. It gives all that was computed."""
        generator = np.random.default_rng(zlib.crc32(self.name.encode())) if data else None

        def make(value: Any) -> Any:
            if isinstance(value, tuple):
                return tuple(map(make, value))
            if isinstance(value, Random | Quantized):
                return value.make(generator)
            return nk.asarray(value) if isinstance(value, np.ndarray) else value

        def like(result: Any) -> Any:
            if isinstance(result, tuple):
                return tuple(map(like, result))
            return Random(result.shape, result.dtype).make(generator)

        args, kwargs = make(self.args), {name: make(value) for name, value in self.kwargs.items()}

        def call() -> Any:
            with nk.options(kernel=self.kernel):
                if self.pullback is None:
                    result = self.op(*args, **kwargs)
                    return args if result is None else result  # such an op writes to its arguments
                result, pullback = nk.vjp(self.op, *args, **kwargs)
                return result, pullback(*like(result if isinstance(result, tuple) else (result,)), **self.pullback)

        return call
