"""`Definition`: what an op is made of, and how a call of it is checked and recorded, with no data."""

from collections.abc import Callable, Sequence
from typing import Any

from numbakern.base import options
from numbakern.base.hardware import Hardware
from numbakern.call import copies, results
from numbakern.call.program import Program
from numbakern.call.split import Split
from numbakern.call.view import View
from numbakern.runtime import strides as arithmetic
from numbakern.runtime.array import Array
from numbakern.runtime.importing import adopt

Settings = tuple[tuple[str, Any], ...]


class Definition:
    """The parts of an `Op`. They get its arrays by position, and its hashable settings by keyword.

    - `operands` names the arrays, for errors. The last name covers any further ones, and a name that ends in `?`
      may be None. A last name that ends in `[]` is a sequence, whose first member gets an index too.
    - `check(*views, **settings)` raises for bad arguments. It returns a `Spec`, or a tuple of these trees, or None.
    - `reference(*arrays, **settings)` is the definition in NumPy. It returns arrays in a tree of the same form.
    - `lower(program, result, *views, **settings)` records the launches. Results are contiguous and aligned, and
      overlap no operand. It is not called when there is nothing to write, unless it `checks_when_empty`: it then
      launches only its checks of lengths or indices, so that a bad one is an error wherever it lies.
    - `updates` names operands that are changed in place.
    - `check_values(*arrays, **settings)` sees the operands that are on the host, and None for the others.
      With `sees_shapes` it gets the others as `Array`s, of which it must read no data.
    - `elementwise` lets `out` be the very same view as an operand, with no temporary.
    - `split(*views, **settings)` returns the `Split` that says how a call on host arrays is cut into blocks.

    A call's runtime `scalars` are int64 values that are no part of the plan's key, so they may change at each call.
    A kernel gets one through `program.scalar`, and `reference` gets them all as the setting `scalars`.
    """

    def __init__(
        self,
        name: str,
        operands: tuple[str, ...],
        check: Callable[..., Any],
        reference: Callable[..., Any],
        lower: Callable[..., None],
        *,
        updates: tuple[str, ...] = (),
        check_values: Callable[..., None] | None = None,
        sees_shapes: bool = False,
        checks_when_empty: bool = False,
        elementwise: bool = False,
        split: Callable[..., Split] | None = None,
    ) -> None:
        self.name, self.operands, self.split = name, operands, split
        self.check, self.reference, self.lower, self.checks_when_empty = check, reference, lower, checks_when_empty
        self.check_values, self.sees_shapes, self.elementwise = check_values, sees_shapes, elementwise
        self.updated = [operands.index(name) for name in updates]

    def name_of(self, index: int) -> str:
        last = len(self.operands) - 1
        name = self.operands[min(index, last)].rstrip("?")
        if name.endswith("[]"):
            return f"{name[:-2]}[{index - last}]"
        return name if index <= last else f"{name}[{index - last}]"

    def adopt(self, index: int, value: Any) -> Any:
        if value is None and self.operands[min(index, len(self.operands) - 1)].endswith("?"):
            return None
        return adopt(self.name_of(index), value)

    def check_host_values(self, operands: Sequence[Any], settings: dict[str, Any]) -> None:
        if self.check_values is not None:
            seen = [None if isinstance(x, Array) and not self.sees_shapes else x for x in operands]
            self.check_values(*seen, **settings)

    def record(
        self, hardware: Hardware | None, signatures: list[Any], settings: dict[str, Any], chosen: options.Options
    ) -> tuple[Any, Program | None]:
        views = [signature and View(slot, *signature) for slot, signature in enumerate(signatures)]
        template = self.check(*(view and copies.native(view) for view in views), **settings)
        if hardware is None:
            return template, None
        specs = [spec for _, spec, _ in results.leaves(template, None)]
        outputs = [
            View(slot, shape, arithmetic.dense(shape, dtype.itemsize), dtype)
            for slot, (shape, dtype) in enumerate(specs, len(views))
        ]
        program = Program(hardware, chosen, len(views) + len(outputs), self.name)
        if self.checks_when_empty or any(view.size for view in (*outputs, *(views[index] for index in self.updated))):
            usable = [view and copies.usable(program, view) for view in views]
            self.lower(program, results.rebuild(template, iter(outputs)), *usable, **settings)
            for index in self.updated:
                if usable[index] is not views[index]:
                    copies.restore(program, views[index], usable[index])
        names = [kernel.name for choice in program.choices for kernel in choice.kernels]
        if names and chosen.kernel is not None and chosen.kernel not in names:
            raise ValueError(f"kernel is {chosen.kernel!r}; expected one of {self.name}'s: {', '.join(names)}")
        return template, program
