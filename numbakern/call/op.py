"""`Op`: the path from a public function's arguments to its result, written once for every op and back end."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from numbakern.base import options
from numbakern.base.dtypes import UINT8, as_dtype
from numbakern.base.hardware import Hardware
from numbakern.base.recent import Recent
from numbakern.call import copies, references, results
from numbakern.call.plan import Plan, Words
from numbakern.call.program import Program, Step
from numbakern.call.view import Spec, View
from numbakern.runtime import backends, staging, streams
from numbakern.runtime import strides as arithmetic
from numbakern.runtime.array import Array, Signature, allocate, bounds, dense_layout, overlap
from numbakern.runtime.device import Device, recordings
from numbakern.runtime.importing import Operand, adopt

Operands = Sequence[Operand | None]
Settings = tuple[tuple[str, Any], ...]


class Planned(BaseException):
    """Carries a program out of a public function, to `explain`. None means the `numpy` back end."""

    def __init__(self, program: Program | None) -> None:
        self.program = program


plans: Recent[tuple[Any, ...], Plan] = Recent(2048)
"""Under `(op, options, settings, *signatures, device)`. No key's options capture, so a captured call finds none."""


class Op:
    """One operation. Its public function calls it with the arrays by position, and hashable settings by keyword.

    - `operands` names the arrays, for errors. The last name covers any further ones, and a name that ends in `?`
      may be None. A last name that ends in `[]` is a sequence, whose first member gets an index too.
    - `check(*views, **settings)` raises for bad arguments. It returns a `Spec`, or a tuple of these trees, or None.
    - `reference(*arrays, **settings)` is the definition in NumPy. It returns arrays in a tree of the same form.
    - `lower(program, result, *views, **settings)` records the launches. Results are contiguous and aligned, and
      overlap no operand. It is not called when there is nothing to write.
    - `updates` names operands that are changed in place.
    - `check_values(*arrays, **settings)` sees the operands that are on the host, and None for the others.
      With `sees_shapes` it gets the others as `Array`s, of which it must read no data.
    - `elementwise` lets `out` be the very same view as an operand, with no temporary.

    A call's `words` are int64 values that are no part of the plan's key, for scalars that change from call to call.
    A kernel gets one through `program.word`, and `reference` gets them all as the setting `words`.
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
        elementwise: bool = False,
    ) -> None:
        self.name, self.operands = name, operands
        self.check, self.reference, self.lower = check, reference, lower
        self.check_values, self.sees_shapes, self.elementwise = check_values, sees_shapes, elementwise
        self._updated = [operands.index(name) for name in updates]

    def __call__(self, *given: Any, out: Any = None, stream: Any = None, words: Any = (), **settings: Any) -> Any:
        return self.apply(given, tuple(settings.items()), out, stream, words)

    def apply(self, given: Sequence[Any], settings: Settings, out: Any, stream: Any, words: Words = ()) -> Any:
        """The same as calling the op, with the settings as pairs. It saves packing keywords and unpacking them.

        The usual call, on arrays of one device and with a plan that is already made, is looked up and launched here.
        """
        chosen = options.current.get()
        key: list[Any] = [self, chosen, settings]
        addresses, reads = [], []
        device = None
        for array in given:
            if type(array) is Array and (device is None or array._storage.device is device):
                device = array._storage.device
                key.append(array._signature)
                addresses.append(array._address)
                reads.append(array._storage)
            elif array is None:
                key.append(None)
                addresses.append(0)
            else:
                device = None
                break
        key.append(device)
        if device is not None and (plan := plans.get(tuple(key))) is not None:
            if plan.simple and out is None:
                return plan.run_simply(addresses, reads, stream, words)
            handle = plan.stream if stream is None else streams.handle_of(stream)
            if plan.in_place and len(reads) == 1 and out is given[0] and out._writable:  # as in `x += 1`
                device.run(plan.launches, [*addresses, out._address, *words[::-1]], handle, reads, reads)
                return out
            fits = out is None or self._fits(out, plan, given)
            if fits and (not self._updated or self._updates_directly(given, dict(settings))):
                arrays = plan.run(given, () if out is None else (out,), handle, words)
                return arrays[0] if type(plan.template) is Spec else results.rebuild(plan.template, iter(arrays))
        return self._call_generally(given, out, streams.for_call(stream), dict(settings), chosen, words)

    def apply_to_one(self, x: Any, settings: Settings, out: Any, stream: Any) -> Any:
        """`apply` for one operand, with no loop before a simple plan."""
        if out is None and type(x) is Array:
            plan = plans.get((self, options.current.get(), settings, x._signature, x._storage.device))
            if plan is not None and plan.simple:
                return plan.run_simply([x._address], (x._storage,), stream)
        return self.apply((x,), settings, out, stream)

    def apply_to_two(self, x1: Array, x2: Array, out: Any, stream: Any) -> Any:
        """The same for two `Array`s and no settings, and also for `x1 += x2` and its like."""
        first, second = reads = x1._storage, x2._storage
        if (out is None or out is x1) and first.device is second.device:
            plan = plans.get((self, options.current.get(), (), x1._signature, x2._signature, first.device))
            if plan is not None and plan.simple:
                if out is None:
                    return plan.run_simply([x1._address, x2._address], reads, stream)
                if plan.in_place and stream is None and x1._writable and not overlap(x1, x2):
                    plan.device.run(
                        plan.launches, [x1._address, x2._address, x1._address], plan.stream, reads, (first,)
                    )
                    return x1
        return self.apply((x1, x2), (), out, stream)

    def update(self, target: Array, x: Array, stream: Any) -> None:
        """The same for an op with no result, no settings and no `check_values`, that changes `target` by `x`."""
        first, second = reads = target._storage, x._storage
        if stream is None and first.device is second.device and target._writable and not overlap(target, x):
            plan = plans.get((self, options.current.get(), (), target._signature, x._signature, first.device))
            if plan is not None and not plan.scratch_bytes:
                plan.device.run(plan.launches, [target._address & ~15, x._address & ~15], plan.stream, reads, (first,))
                return
        self.apply((target, x), (), None, stream)

    def update_alone(self, target: Array, words: Words, stream: Any) -> None:
        """The same for an op that changes `target` by two `words`."""
        if stream is None and target._writable:
            storage = target._storage
            plan = plans.get((self, options.current.get(), (), target._signature, storage.device))
            if plan is not None and not plan.scratch_bytes:
                plan.device.run(plan.launches, [target._address & ~15, words[1], words[0]], plan.stream, (), (storage,))
                return
        self.apply((target,), (), None, stream, words)

    def _fits(self, out: Any, plan: Plan, operands: Sequence[Any]) -> bool:
        """Whether `out` needs none of the general path's checks and copies."""
        usable = type(out) is Array and type(plan.template) is Spec and out._writable
        return usable and out._storage.device is plan.device and self._takes(out, plan.results[0][0], operands)

    def _updates_directly(self, operands: Sequence[Any], settings: dict[str, Any]) -> bool:
        """The same, for the operands that are changed in place. Their strides were checked before the plan was made."""
        for index in self._updated:
            target = operands[index]
            if not target._writable:
                return False
            for place, other in enumerate(operands):
                if place != index and other is not None and overlap(other, target):
                    return False
        self._check_values(operands, settings)
        return True

    def _check_values(self, operands: Sequence[Any], settings: dict[str, Any]) -> None:
        if self.check_values is not None:
            seen = [None if isinstance(x, Array) and not self.sees_shapes else x for x in operands]
            self.check_values(*seen, **settings)

    def _call_generally(
        self,
        given: Sequence[Any],
        out: Any,
        stream: int,
        settings: dict[str, Any],
        chosen: options.Options,
        words: Words,
    ) -> Any:
        operands = [self._adopt(index, value) for index, value in enumerate(given)]
        for index in self._updated:
            results.check_writable(self._name(index), given[index], operands[index])
        outs = {id(leaf): adopt("out", leaf) for leaf in _arrays_in(out)}
        resident = [(self._name(i), x) for i, x in enumerate(operands) if isinstance(x, Array)]
        resident += [("out", x) for x in outs.values() if isinstance(x, Array)]
        signatures = [_signature(operand) for operand in operands]
        if chosen.explaining:
            hardware = chosen.hardware or _device_of(resident).hardware
            template, program = self._record(hardware, signatures, settings, chosen)
            if program is not None:
                targets = [outs.get(id(leaf)) for _, _, leaf in results.leaves(template, out)]
                self._explain_copies(program, template, operands, targets)
            raise Planned(program)
        device = _device_of(resident)
        plan = self._plan(device, signatures, settings, chosen)

        wanted = list(results.leaves(plan.template, out))
        targets = [None if leaf is None else outs.get(id(leaf)) for _, _, leaf in wanted]
        for (name, spec, leaf), target in zip(wanted, targets, strict=True):
            if leaf is not None:
                if target is None:
                    raise TypeError(f"{name} is a tuple; expected an array of shape {spec.shape}")
                results.check_writable(name, leaf, target)
                results.check_out(name, target, spec)
        if device.hardware is None:
            values = self._on_host(plan, operands, targets, stream, bool(resident), settings, words)
        else:
            self._check_values(operands, settings)
            values = self._on_device(device, plan, operands, targets, stream, bool(resident), words)
        finished = (value if leaf is None else leaf for (_, _, leaf), value in zip(wanted, values, strict=True))
        return results.rebuild(plan.template, finished)

    def _name(self, index: int) -> str:
        last = len(self.operands) - 1
        name = self.operands[min(index, last)].rstrip("?")
        if name.endswith("[]"):
            return f"{name[:-2]}[{index - last}]"
        return name if index <= last else f"{name}[{index - last}]"

    def _adopt(self, index: int, value: Any) -> Any:
        if value is None and self.operands[min(index, len(self.operands) - 1)].endswith("?"):
            return None
        return adopt(self._name(index), value)

    def _plan(self, device: Device, signatures: list[Any], settings: dict[str, Any], chosen: options.Options) -> Plan:
        key = (self, chosen._replace(capture=None), tuple(settings.items()), *signatures, device)
        plan = plans.get(key)
        if plan is None:
            hardware = device.hardware if device.lowers else None
            template, program = self._record(hardware, signatures, settings, chosen)
            layouts = [dense_layout(*spec) for _, spec, _ in results.leaves(template, None)]
            plan = Plan(device, chosen.stream, template, layouts, self._updated)
            if program is None:
                return plan
            aligned = not any(signature[3] for signature in signatures if signature)
            simple = aligned and type(template) is Spec and not program.scratch_bytes and not self._updated
            plan = dataclasses.replace(
                plan,
                scratch_bytes=program.scratch_bytes,
                launches=device.launches_for(program),
                simple=simple,
                in_place=simple and self.elementwise and signatures[:1] == [layouts[0][0]],
            )
            plans.remember(key, plan)
        return plan

    def _record(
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
        if any(view.size for view in (*outputs, *(views[index] for index in self._updated))):
            usable = [view and copies.usable(program, view) for view in views]
            self.lower(program, results.rebuild(template, iter(outputs)), *usable, **settings)
            for index in self._updated:
                if usable[index] is not views[index]:
                    copies.restore(program, views[index], usable[index])
        names = [kernel.name for choice in program.choices for kernel in choice.kernels]
        if names and chosen.kernel is not None and chosen.kernel not in names:
            raise ValueError(f"kernel is {chosen.kernel!r}; expected one of {self.name}'s: {', '.join(names)}")
        return template, program

    def _on_host(
        self,
        plan: Plan,
        operands: Operands,
        targets: Operands,
        stream: int,
        resident: bool,
        settings: dict[str, Any],
        words: Words,
    ) -> list[Any]:
        def reference(*arrays: Any) -> Any:
            self._check_values(arrays, settings)
            return self.reference(*arrays, **(settings | {"words": words} if words else settings))

        if stream in recordings:
            return references.record(self.name, reference, plan, operands, targets, stream)
        return references.evaluate(self.name, reference, plan, operands, targets, resident)

    def _on_device(
        self,
        device: Device,
        plan: Plan,
        operands: Operands,
        targets: Operands,
        stream: int,
        resident: bool,
        words: Words,
    ) -> list[Any]:
        staged: list[Any] = [staging.upload(device, x, stream) if isinstance(x, np.ndarray) else x for x in operands]
        for index in self._overwritten(operands):
            staged[index] = _snapshot(staged[index], stream)
        direct = self._direct(targets, [signature for signature, _ in plan.results], staged)
        arrays = plan.run(staged, direct, stream, words)

        for index in self._updated:
            if isinstance(operands[index], np.ndarray):
                deliver(staged[index], operands[index], stream)
        values: list[Any] = []
        for array, target in zip(arrays, targets, strict=True):
            if target is not None and target is not array:
                deliver(array, target, stream)
            values.append(array if resident or target is not None else staging.download(array, stream)[()])
        return values

    def _overwritten(self, operands: Operands) -> list[int]:
        """The operands that are only read, but lie in one that is changed. The kernels get copies of them."""
        updated = [x for index in self._updated if isinstance(x := operands[index], Array)]
        return [
            index
            for index, x in enumerate(operands)
            if index not in self._updated and isinstance(x, Array) and any(overlap(x, other) for other in updated)
        ]

    def _direct(self, targets: Operands, layouts: Sequence[Signature], operands: Operands) -> list[Array | None]:
        """Each target that the kernels can write straight into, and None for each that gets a copy."""
        direct: list[Array | None] = []
        for target, layout in zip(targets, layouts, strict=True):
            others = [x for x in (*operands, *direct) if isinstance(x, Array)]
            direct.append(target if isinstance(target, Array) and self._takes(target, layout, others) else None)
        return direct

    def _explain_copies(self, program: Program, template: Any, operands: Sequence[Any], targets: Operands) -> None:
        """Give a program the copies that `_on_device` would make around it."""

        def copy(destination: Signature, source: Signature, nbytes: int) -> list[Step]:
            program.temporary_bytes += nbytes
            _, assignment = ASSIGN._record(program.hardware, [destination, source], {}, program.options)
            return assignment.steps if assignment else []

        for index in self._overwritten(operands):
            low, high = bounds(operands[index])
            span = ((high - low,), (1,), UINT8, low & 15)
            program.before += copy(span, span, high - low)
        layouts = [dense_layout(*spec) for _, spec, _ in results.leaves(template, None)]
        direct = self._direct(targets, [layout for layout, _ in layouts], operands)
        for target, taken, (layout, nbytes) in zip(targets, direct, layouts, strict=True):
            if isinstance(target, Array) and taken is None:
                program.after += copy(target._signature, layout, nbytes)
            elif isinstance(target, np.ndarray) and (dtype := as_dtype("out", target.dtype)) != layout[2]:
                program.after += copy(dense_layout(layout[0], dtype)[0], layout, target.nbytes)

    def _takes(self, target: Array, result: Signature, others: Sequence[Any]) -> bool:
        """Whether the kernels can write a result straight into `target`, while they use the `others`."""
        if target._signature != result:  # it may differ only in strides that do not matter
            shape, _, dtype, _ = result
            if target.shape != shape or target.dtype != dtype or target._address & 15 or not target._dense:
                return False
        for other in others:
            if other is not None:
                same = other._address == target._address and other._signature == target._signature
                if not (self.elementwise and same) and overlap(other, target):
                    return False
        return True


def _arrays_in(tree: Any) -> list[Any]:
    if isinstance(tree, tuple):
        return [leaf for branch in tree for leaf in _arrays_in(branch)]
    return [] if tree is None else [tree]


def _signature(operand: Operand | None) -> Any:
    if operand is None:
        return None
    return operand._signature if isinstance(operand, Array) else staging.layout_on_device(operand)


def _device_of(arrays: list[tuple[str, Array]]) -> Device:
    """The device that holds all the arrays, or the current one if there are none."""
    if not arrays:
        return backends.device()
    first, device = arrays[0][0], arrays[0][1]._storage.device
    for name, array in arrays:
        other = array._storage.device
        if other.backend != backends.backend():
            raise ValueError(f"{name} is an array of the {other.backend} back end; expected {backends.backend()}")
        if other is not device:
            raise ValueError(f"{name} is on {other}; expected it on {device}, where {first} is")
    return device


def _snapshot(array: Array, stream: int) -> Array:
    """A private copy of all the bytes under an array, viewed with the same signature so that its plan still holds."""
    low, high = arithmetic.span(array.shape, array.strides, array.itemsize)
    device, start = array._storage.device, (array._address + low) & 15
    room = allocate(device, (start + high - low,), UINT8, stream)
    ASSIGN(room[start:], array._derive(low, (high - low,), (1,), room.dtype), stream=stream)
    return room._derive(start - low, array.shape, array.strides, array.dtype)


def deliver(array: Any, target: Any, stream: int) -> None:
    """Copy an `Array` into an array on the same device or on the host, casting on the device."""
    if isinstance(target, Array):
        ASSIGN(target, array, stream=stream)
        return
    dtype = target.dtype if target.dtype.isnative else target.dtype.newbyteorder("=")
    if array.dtype != dtype or not array._dense:
        array = CAST(array, dtype=dtype, stream=stream)
    staging.download(array, stream, target)


ASSIGN = Op(
    "assign",
    ("destination", "value"),
    copies.check_assignment,
    lambda destination, value: np.copyto(destination, copies.cast_on_host(value, destination.dtype)),
    lambda program, _, destination, value: copies.copy(program, destination, value.broadcast_to(destination.shape)),
    updates=("destination",),
)
"""`destination[...] = value`."""

CAST = Op(
    "astype", ("x",), copies.check_cast, copies.cast_on_host, lambda program, y, x, dtype: copies.copy(program, y, x)
)
"""A contiguous copy, in `dtype`."""
