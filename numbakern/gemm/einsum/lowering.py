"""The lowering of an `einsum` equation to products, sums and copies.

A diagonal is a view. A letter that only one operand has, and the result lacks, is summed first. Then the operands are
contracted in pairs: by one batched GEMM, whose batch, M, N and K are each a group of letters, or by an elementwise
product where there is no K. An operand is copied only if the axes of one of its groups have no single stride.
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from numbakern.arrays.operators import OPERATOR_KERNEL
from numbakern.arrays.reductions.lowering import lower_reduction
from numbakern.base import dtypes
from numbakern.base.dtypes import DType
from numbakern.call import copies
from numbakern.call.program import Program
from numbakern.call.view import View
from numbakern.gemm.dense.lowering import lower_product
from numbakern.gemm.einsum.subscripts import Equation, contraction_order, relabelled
from numbakern.inline.plans import record_elementwise


class _Factor(NamedTuple):
    """A view with a different letter for each axis, and no axis of length 1."""

    view: View
    term: str

    @classmethod
    def of(cls, view: View, term: str) -> "_Factor":
        letters = "".join(dict.fromkeys(letter for letter, n in zip(term, view.shape, strict=True) if n != 1))
        return cls(relabelled(view, term, letters), letters)

    def along(self, *groups: str) -> View:
        return relabelled(self.view, self.term, "".join(groups))

    def in_memory_order(self, letters: Iterable[str]) -> str:
        """Those of `letters` that it has, from the outermost."""
        own = (letter for letter in self.term if letter in letters)
        return "".join(sorted(own, key=lambda letter: -abs(self.view.strides[self.term.index(letter)])))


def lower_einsum(program: Program, y: View, views: Sequence[View], equation: Equation, precision: str) -> None:
    """Record `y = einsum(equation, *views)`. Operands are taken in their promoted dtype."""
    lengths, dtype = equation.lengths([view.shape for view in views]), dtypes.promote(*(view.dtype for view in views))
    if 0 in lengths.values():
        copies.fill(program, y)
        return
    result, factors = _Factor.of(y, equation.output), list(map(_Factor.of, views, equation.terms))
    contraction = _Contraction(program, lengths, dtype, precision)

    def needed(others: Sequence[_Factor]) -> set[str]:
        return set(result.term).union(*(factor.term for factor in others))

    if len(factors) == 1:
        factors = [contraction.summed(factors[0], needed([]), result)]
    else:
        factors = [contraction.summed(x, needed(factors[:i] + factors[i + 1 :])) for i, x in enumerate(factors)]
    reduced = Equation(tuple(factor.term for factor in factors), result.term)
    for first, second in contraction_order(reduced, tuple(factor.view.shape for factor in factors)):
        b, a = factors.pop(second), factors.pop(first)
        factors.append(contraction.product(a, b, needed(factors), None if factors else result))
    if factors[0] is not result:
        copies.copy(program, result.view, factors[0].along(result.term))


class _Contraction(NamedTuple):
    """Each step is given the `result` if it is the last, and writes there if it can give that order of the letters."""

    program: Program
    lengths: dict[str, int]
    dtype: DType
    precision: str

    def summed(self, x: _Factor, needed: set[str], result: _Factor | None = None) -> _Factor:
        kept = x.in_memory_order(needed) if result is None else result.term
        if not (dropped := x.in_memory_order(set(x.term) - needed)):
            return x
        narrows = result is not None and x.view.itemsize > result.view.itemsize  # a sum would round each term first
        y = self._destination(kept, None if narrows else result)
        lower_reduction(self.program, "sum", y.view, x.along(kept, dropped), tuple(range(len(kept), len(x.term))))
        return y

    def product(self, a: _Factor, b: _Factor, needed: set[str], result: _Factor | None) -> _Factor:
        larger, smaller = (a, b) if a.view.size >= b.view.size else (b, a)
        shared = set(a.term) & set(b.term)
        k = larger.in_memory_order(shared - needed)
        # Many dot products are no work for a GEMM if they lie across memory, or would each fill a tensor core's tile.
        dots = len(k) < len(shared) == len(a.term) == len(b.term)
        if not k or (dots and (larger.view.itemsize < 4 or larger.in_memory_order(shared)[-1] not in k)):
            letters = smaller.in_memory_order(needed - shared) + larger.in_memory_order(larger.term)
            y = self._destination(letters, None) if k or result is None else result
            operands, name = (a.along(y.term), b.along(y.term)), "logical_and" if self.dtype == bool else "multiply"
            given = (dtypes.computed_as(self.dtype),) * 2
            record_elementwise(self.program, OPERATOR_KERNEL, name, (y.view,), operands, given)
            return self.summed(y, needed, result)

        batch = larger.in_memory_order(shared & needed)
        m, n = (x.in_memory_order(needed - shared) for x in (a, b))
        if result is not None and result.term == batch + n + m:
            a, b, m, n = b, a, n, m
        y = self._destination(batch + m + n, result)
        lhs, rhs = self._matrices(a, batch, m, k), self._matrices(b, batch, n, k)
        symmetric = all(getattr(lhs, name) == getattr(rhs, name) for name in ("slot", "offset", "shape", "strides"))
        out = y.view.reshape(*lhs.shape[:-1], rhs.shape[-2])
        symmetric = symmetric and out.shape[-1] > 1
        lower_product(self.program, out, lhs, rhs.mT, precision=self.precision, symmetric=symmetric)
        return y

    def _destination(self, term: str, result: _Factor | None) -> _Factor:
        """An intermediate keeps the precision that it was added up in."""
        if result is not None and result.term == term:
            return result
        dtype = dtypes.computed_as(self.dtype) if result is None else result.view.dtype
        return _Factor(self.program.scratch(tuple(self.lengths[letter] for letter in term), dtype), term)

    def _matrices(self, x: _Factor, batch: str, rows: str, k: str) -> View:
        """With the axes of `batch`, one for all of `rows`, and one for all of `k`."""
        view = x.along(batch, rows, k)
        if view.dtype not in (self.dtype, dtypes.computed_as(self.dtype)):  # two narrow ones would promote to less
            view = copies.contiguous(self.program, view, self.dtype)
        matrix = (math.prod(self.lengths[letter] for letter in group) for group in (rows, k))
        return copies.reshape(self.program, view, *view.shape[: len(batch)], *matrix)
