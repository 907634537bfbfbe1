"""`Op`: the path from a public function's arguments to its result, written once for every op and back end."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from numbakern.base import options, trees
from numbakern.base.dtypes import UINT8
from numbakern.base.errors import DeviceError
from numbakern.call import aliasing, blocking, copies, references, results, streaming
from numbakern.call.definition import Settings
from numbakern.call.plan import Plan, Scalars, plans
from numbakern.call.program import Program
from numbakern.call.repeats import Repeats
from numbakern.call.staged import Staged
from numbakern.call.view import Spec
from numbakern.runtime import backends, staging, streams
from numbakern.runtime import strides as arithmetic
from numbakern.runtime.array import Array, allocate, dense_layout
from numbakern.runtime.device import Device, recordings
from numbakern.runtime.importing import Operand, adopt

Operands = Sequence[Operand | None]


class Planned(BaseException):
    """Carries a program out of a public function, to `explain`. None means the `numpy` back end."""

    def __init__(self, program: Program | None, call: blocking.Call | None = None) -> None:
        self.program, self.call = program, call


class Op(Repeats):
    """One operation. `Definition` describes its constructor, and `Repeats` the ways to call it.

    This class has the general path. It reads any kind of array, checks `out`, makes the plan, and makes the copies that
    NumPy arrays and overlap call for.
    """

    def _call_generally(self, given: Sequence[Any], pairs: Settings, out: Any, stream: Any, scalars: Scalars) -> Any:
        chosen, stream, settings = options.current.get(), streams.for_call(stream), dict(pairs)
        repeat = self._key_on_host(given, pairs, out, chosen) if backends.backend() == "numpy" else None
        if repeat and (plan := plans.get(repeat)) is not None:
            values = self._on_host(plan, given, [out] * len(plan.results), stream, True, settings, scalars)
            return results.rebuild(plan.template, iter(values)) if out is None else out
        operands = [self.adopt(index, value) for index, value in enumerate(given)]
        for index in self.updated:
            results.check_writable(self.name_of(index), given[index], operands[index])
        outs = {id(leaf): adopt("out", leaf) for leaf in trees.present(out)}
        resident = [(self.name_of(i), x) for i, x in enumerate(operands) if isinstance(x, Array)]
        resident += [("out", x) for x in outs.values() if isinstance(x, Array)]
        signatures = [blocking.signature_of(operand) for operand in operands]
        if chosen.explaining:
            hardware = chosen.hardware or device_of(resident).hardware
            template, program = self.record(hardware, signatures, settings, chosen)
            targets = [outs.get(id(leaf)) for _, _, leaf in results.leaves(template, out)] if program else []
            raise Planned(program, blocking.Call(self, template, operands, targets, settings, scalars))
        device = device_of(resident)
        plan = self._plan(device, signatures, settings, chosen)

        wanted = list(results.leaves(plan.template, out))
        targets = [None if leaf is None else outs.get(id(leaf)) for _, _, leaf in wanted]
        for (name, spec, leaf), target in zip(wanted, targets, strict=True):
            if leaf is not None:
                if target is None:
                    raise TypeError(f"{name} is a tuple; expected an array of shape {spec.shape}")
                results.check_writable(name, leaf, target)
                results.check_out(name, target, spec)
        schedule = None
        if (plan.nbytes >= blocking.LARGE_BYTES or chosen.memory_limit) and stream not in recordings:
            call = blocking.Call(self, plan.template, operands, targets, settings, scalars)
            try:
                schedule = blocking.schedule(call, device)
            except DeviceError:
                if chosen.frugal:
                    raise
                with options.override(frugal=True):
                    return self._call_generally(given, pairs, out, stream, scalars)
        if schedule is not None:
            self.check_host_values(operands, settings)
            values = streaming.run(call, schedule, device, stream)
        elif device.hardware is None:
            values = self._on_host(plan, operands, targets, stream, bool(resident), settings, scalars)
            if repeat and resident and not chosen.memory_limit:
                plans.remember(repeat, plan)
        else:
            self.check_host_values(operands, settings)
            values = self._on_device(device, plan, operands, targets, stream, bool(resident), scalars)
        finished = (value if leaf is None else leaf for (_, _, leaf), value in zip(wanted, values, strict=True))
        return results.rebuild(plan.template, finished)

    def _key_on_host(self, given: Sequence[Any], pairs: Settings, out: Any, chosen: options.Options) -> Any:
        """The key of a call on `Array`s of the `numpy` back end, or None for any other call.

        The checks there take longer than a small op, so the key holds all that they depend on, and a repeat skips them.
        """
        key: list[Any] = [self, chosen, pairs]
        for x in (*given, out):
            if x is not None and (type(x) is not Array or x._storage.device is not backends.HOST):
                return None
            key.append(None if x is None else (x._signature, x._writable))
        return tuple(key) if chosen.capture is None else None

    def _plan(self, device: Device, signatures: list[Any], settings: dict[str, Any], chosen: options.Options) -> Plan:
        key = (self, chosen._replace(capture=None), tuple(settings.items()), *signatures, device)
        plan = plans.get(key)
        if plan is None:
            hardware = device.hardware if device.lowers else None
            template, program = self.record(hardware, signatures, settings, chosen)
            layouts = [dense_layout(*spec) for _, spec, _ in results.leaves(template, None)]
            nbytes = sum(size for _, size in layouts) + sum(math.prod(x[0]) * x[2].itemsize for x in signatures if x)
            plan = Plan(device, chosen.stream, template, layouts, self.updated, nbytes=nbytes)
            if program is None:
                return plan
            aligned = not any(signature[3] for signature in signatures if signature)
            simple = aligned and type(template) is Spec and not program.scratch_bytes and not self.updated
            frugally = chosen._replace(capture=None, frugal=True)
            plan = dataclasses.replace(
                plan,
                scratch_bytes=program.scratch_bytes,
                nbytes=nbytes + program.scratch_bytes,
                launches=device.launches_for(program),
                simple=simple,
                in_place=simple and self.elementwise and signatures[:1] == [layouts[0][0]],
                assigns=self.updated == [0] and not (layouts or program.scratch_bytes or self.check_values),
                frugal=functools.partial(self._plan, device, signatures, settings, frugally),
            )
            plans.remember(key, plan)
        return plan

    def _on_host(
        self,
        plan: Plan,
        operands: Operands,
        targets: Operands,
        stream: int,
        resident: bool,
        settings: dict[str, Any],
        scalars: Scalars,
    ) -> list[Any]:
        def reference(*arrays: Any) -> Any:
            self.check_host_values(arrays, settings)
            return self.reference(*arrays, **(settings | {"scalars": scalars} if scalars else settings))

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
        scalars: Scalars,
    ) -> list[Any]:
        staged: list[Any] = list(operands)
        changed: list[Staged] = []
        uploaded: dict[Any, Any] | None = {} if len(operands) > 1 else None
        for index, x in enumerate(operands):
            if isinstance(x, np.ndarray) and index in self.updated:
                changed.append(Staged(device, [x], stream))
                staged[index] = changed[-1].copy
            elif isinstance(x, np.ndarray):
                staged[index] = staging.upload(device, x, stream, uploaded)
        for index in aliasing.overwritten(self, operands):
            staged[index] = _snapshot(staged[index], stream)
        direct = aliasing.direct_targets(self, targets, [signature for signature, _ in plan.results], staged)
        arrays = plan.run(staged, direct, stream, scalars)

        for each in changed:
            each.write_back(stream)
        values: list[Any] = []
        for array, target in zip(arrays, targets, strict=True):
            if target is not None and target is not array:
                deliver(array, target, stream)
            values.append(array if resident or target is not None else staging.download(array, stream)[()])
        return values


def device_of(arrays: list[tuple[str, Array]]) -> Device:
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
    copies.assign_on_host,
    lambda program, _, destination, value: copies.copy(program, destination, value.broadcast_to(destination.shape)),
    updates=("destination",),
)
"""`destination[...] = value`."""

CAST = Op(
    "astype", ("x",), copies.check_cast, copies.cast_on_host, lambda program, y, x, dtype: copies.copy(program, y, x)
)
"""A contiguous copy, in `dtype`."""
