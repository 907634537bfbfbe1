"""A repeated call, which only looks up its plan, allocates and launches. Its microseconds are a small op's whole cost.

`Repeats.apply` is the one way that every op can take. `apply_to_one` and `apply_to_two` unroll its loop, which saves
0.2 to 0.4 µs of the 2.2 to 2.5 µs that a call spends above the driver, and about 1.5 µs in `x += y` and `x[...] = y`.
"""

from collections.abc import Sequence
from typing import Any

from numbakern.base import options
from numbakern.call import aliasing, results
from numbakern.call.definition import Definition, Settings
from numbakern.call.plan import Plan, Scalars, plans
from numbakern.call.view import Spec
from numbakern.runtime import streams
from numbakern.runtime.array import Array, overlap
from numbakern.runtime.importing import adopt, tensor_types

_find_plan, _current_options = plans.get, options.current.get  # bound once, as each look-up would show


class Repeats(Definition):
    """The calls of an op on `Array`s of one device, with a plan that is already made, and that need no copy."""

    def _call_generally(self, given: Sequence[Any], settings: Settings, out: Any, stream: Any, scalars: Scalars) -> Any:
        """Any other call."""
        raise NotImplementedError

    def __call__(self, *given: Any, out: Any = None, stream: Any = None, scalars: Any = (), **settings: Any) -> Any:
        return self.apply(given, tuple(settings.items()), out, stream, scalars)

    def apply(self, given: Sequence[Any], settings: Settings, out: Any, stream: Any, scalars: Scalars = ()) -> Any:
        """The same as calling the op, with the settings as pairs. It saves packing keywords and unpacking them."""
        key: list[Any] = [self, _current_options(), settings]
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
            elif type(array) in tensor_types and array.is_cuda:
                return self.apply(self._viewed(given), settings, out, stream, scalars)
            else:
                device = None
                break
        key.append(device)
        if device is not None and (plan := _find_plan(tuple(key))) is not None:
            if plan.simple and out is None:
                return plan.run_simply(addresses, reads, stream, scalars)
            handle = plan.stream if stream is None else streams.handle_of(stream)
            if plan.in_place and len(reads) == 1 and out is given[0] and out._writable:  # as in `x += 1`
                device.run(plan.launches, [*addresses, out._address, *scalars[::-1]], handle, reads, reads)
                return out
            fits = out is None or self._fits(out, plan, given)
            if fits and (not self.updated or self._updates_directly(given, dict(settings))):
                arrays = plan.run(given, () if out is None else (out,), handle, scalars)
                return arrays[0] if type(plan.template) is Spec else results.rebuild(plan.template, iter(arrays))
            if type(out) in tensor_types and out.is_cuda:
                self.apply(given, settings, adopt("out", out), stream, scalars)
                return out
        return self._call_generally(given, settings, out, stream, scalars)

    def apply_to_one(self, x: Any, settings: Settings, out: Any, stream: Any, scalars: Scalars = ()) -> Any:
        """`apply` for one operand."""
        if out is None and type(x) is Array:
            storage = x._storage
            plan = _find_plan((self, _current_options(), settings, x._signature, storage.device))
            if plan is not None:
                if plan.simple:
                    return plan.run_simply([x._address], (storage,), stream, scalars)
                if plan.assigns and stream is None and x._writable:
                    return plan.device.run(
                        plan.launches, [x._address & ~15, *scalars[::-1]], plan.stream, (), (storage,)
                    )
        return self.apply((x,), settings, out, stream, scalars)

    def apply_to_two(self, x1: Array, x2: Array, out: Any, stream: Any) -> Any:
        """`apply` for two `Array`s and no settings."""
        first, second = reads = x1._storage, x2._storage
        if first.device is second.device:
            plan = _find_plan((self, _current_options(), (), x1._signature, x2._signature, first.device))
            if plan is not None:
                if plan.simple and out is None:
                    return plan.run_simply([x1._address, x2._address], reads, stream)
                writes_first = plan.assigns if out is None else plan.in_place and out is x1
                if writes_first and stream is None and x1._writable and not overlap(x1, x2):
                    addresses = [x1._address & ~15, x2._address & ~15, x1._address]  # an assignment has no third
                    plan.device.run(plan.launches, addresses, plan.stream, reads, (first,))
                    return out
        return self.apply((x1, x2), (), out, stream)

    def _viewed(self, given: Sequence[Any]) -> list[Any]:
        """The operands, with an `Array` for each of PyTorch's CUDA tensors."""
        return [adopt(self.name_of(i), x) if type(x) in tensor_types and x.is_cuda else x for i, x in enumerate(given)]

    def _fits(self, out: Any, plan: Plan, operands: Sequence[Any]) -> bool:
        """Whether `out` needs none of the general path's checks and copies."""
        usable = type(out) is Array and type(plan.template) is Spec and out._writable
        return usable and out._storage.device is plan.device and aliasing.takes(self, out, plan.results[0][0], operands)

    def _updates_directly(self, operands: Sequence[Any], settings: dict[str, Any]) -> bool:
        """The same, for the operands that are changed in place. Their strides were checked before the plan was made."""
        for index in self.updated:
            target = operands[index]
            if not target._writable:
                return False
            for place, other in enumerate(operands):
                if place != index and other is not None and overlap(other, target):
                    return False
        self.check_host_values(operands, settings)
        return True
