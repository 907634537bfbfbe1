"""Attention sinks, and a row's lse. A head's sink is one more logit in each of its softmaxes, whose value is zero.

    gap = sink - row_max * softmax_scale,    o = acc_o / (row_sum + exp(gap)),    lse = logaddexp(lse of the keys, sink)

So only the last step of a row sees it, once all the splits of its keys are combined.
"""

import math
from dataclasses import dataclass
from typing import Any

from numbakern.attention.params import Output
from numbakern.attention.scheduler import Row
from numbakern.base.dtypes import FLOAT32, DType
from numbakern.compiler.language import Static, at, device
from numbakern.compiler.parameters import Tensor1
from numbakern.ptx import exact
from numbakern.tiles.elements import Elements

_plain_fma = device(lambda a, b, c: a * b + c)


@dataclass(frozen=True)
class Sinks(Static):
    accumulator: DType
    dtype: DType | None
    """That of the sinks, or None for a call without them."""

    @device
    def share_of_keys(self, out: Output, row: Row, row_max: Any, softmax_scale: Any, row_sum: Any) -> Any:
        """The part of a row's weight that its sink leaves to the keys, by which `acc_o / row_sum` is multiplied."""
        if self.given:
            return self.share(self._sink(out, row), row_max, softmax_scale, row_sum)
        return self._value(1)

    @device
    def share(self, sink: Any, row_max: Any, softmax_scale: Any, row_sum: Any) -> Any:
        return row_sum / (row_sum + math.exp(self._gap(sink, row_max, softmax_scale)))

    @device
    def store_lse(self, out: Output, row: Row, row_max: Any, softmax_scale: Any, log_sum: Any) -> None:
        """Store a row's lse, and its two terms apart for the backward pass. `log_sum` is that of the keys alone."""
        lse = row_max * softmax_scale + log_sum
        if self.given:
            sink = self._sink(out, row)
            lse, log_sum = self._logaddexp(lse, sink), self._logaddexp(log_sum, self._gap(sink, row_max, softmax_scale))
        if out.lse.address:
            self._single.write(at(out.lse, row.batch, row.head, row.token), lse)
        self.store_statistics(out, row, row_max, log_sum)

    @device
    def store_statistics(self, out: Output, row: Row, row_max: Any, log_sum: Any) -> None:
        if out.statistics.address:
            address = at(out.statistics, row.batch, row.head, row.token)
            self._single.write(address, row_max)
            self._single.write(address + self._single.size, log_sum)

    @device
    def probability(self, sinks: Tensor1, head: int, row_max: Any, softmax_scale: Any, log_sum: Any) -> Any:
        """The sink's own p, from the statistics that `store_lse` left."""
        gap = self._gap(self.read(sinks, head), row_max, softmax_scale)
        if gap == self._value(-math.inf):
            return self._value(0)
        return self._value(1) if gap >= log_sum else math.exp(gap - log_sum)

    @device
    def read(self, sinks: Tensor1, head: int) -> Any:
        return self._value(self._elements.read(at(sinks, head)))

    @device
    def _sink(self, out: Output, row: Row) -> Any:
        return self.read(out.sinks, row.head) if row.exists & row.live else self._value(-math.inf)

    @device
    def _gap(self, sink: Any, row_max: Any, softmax_scale: Any) -> Any:
        """Both passes must round it alike. A sink of -inf is none, even for a row that has no key."""
        return sink if sink == self._value(-math.inf) else self._fma(-row_max, softmax_scale, sink)

    @device
    def _logaddexp(self, a: Any, b: Any) -> Any:
        return max(a, b) + math.log1p(math.exp(self._value(0) if a == b else -abs(a - b)))

    @property
    def given(self) -> bool:
        return self.dtype is not None

    @property
    def _fma(self) -> Any:
        return exact.fma if self.accumulator == FLOAT32 else _plain_fma  # in float64 the scale is 1

    @property
    def _value(self) -> Any:
        return self.accumulator.type

    @property
    def _single(self) -> Elements:
        return Elements(self.accumulator)

    @property
    def _elements(self) -> Elements:
        assert self.dtype is not None
        return Elements(self.dtype)
