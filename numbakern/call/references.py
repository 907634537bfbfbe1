"""A call on the `numpy` back end, where an op's reference takes the place of its launches."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from numbakern.call import results
from numbakern.call.plan import Plan
from numbakern.runtime import backends
from numbakern.runtime.array import Array, filling, host_view
from numbakern.runtime.host import as_bytes
from numbakern.runtime.recording import refused_transfer


def evaluate(
    name: str,
    reference: Callable[..., Any],
    plan: Plan,
    operands: Sequence[Any],
    targets: Sequence[Any],
    resident: bool,
) -> list[Any]:
    """The results, also written into `targets` where they are given. They are `Array`s if the call is `resident`."""
    operands = on_host(operands)
    updated = [operands[index] for index in plan.updated]
    inputs = [x if x is None or index in plan.updated else _readable(x, updated) for index, x in enumerate(operands)]
    with np.errstate(all="ignore"):
        computed = list(results.leaves(plan.template, reference(*inputs)))
        arrays = [_readable(np.asarray(value, spec.dtype, order="C"), operands) for _, spec, value in computed]
        values: list[Any] = []
        for array, target, (signature, _) in zip(arrays, targets, plan.results, strict=True):
            assert array.shape == signature[0], f"the reference of {name} gave {array.shape}, not {signature[0]}"
            if target is not None:
                (host_view(target) if isinstance(target, Array) else target)[...] = array
            if resident:
                values.append(filling(backends.HOST.adopt(as_bytes(array)), signature))
            else:
                values.append(array[()])
    return values


def record(
    name: str,
    reference: Callable[..., Any],
    plan: Plan,
    operands: Sequence[Any],
    targets: Sequence[Any],
    stream: int,
) -> list[Array]:
    """The same inside `capture`: the results are only allocated, and each replay evaluates them."""
    if any(isinstance(x, np.ndarray) for x in (*operands, *targets)):
        raise refused_transfer("A NumPy array cannot be used")
    arrays = [
        filling(plan.device.allocate(nbytes, stream), signature) if target is None else target
        for target, (signature, nbytes) in zip(targets, plan.results, strict=True)
    ]
    inputs, outputs = on_host(operands), on_host(arrays)

    def launch(addresses: Sequence[int], stream: int) -> None:
        evaluate(name, reference, plan, inputs, outputs, resident=False)

    written = [*arrays, *(operands[index] for index in plan.updated)]
    plan.device.run(
        [launch], (), stream, [x._storage for x in operands if x is not None], [x._storage for x in written]
    )
    return arrays


def on_host(arrays: Sequence[Any]) -> list[Any]:
    return [host_view(x) if isinstance(x, Array) else x for x in arrays]


def _readable(array: Any, written: Sequence[Any]) -> Any:
    """A NumPy array in native byte order that shares no memory with any of `written`."""
    shared = any(other is not None and np.may_share_memory(array, other) for other in written)
    return array.astype(array.dtype if array.dtype.isnative else array.dtype.newbyteorder("="), copy=shared)
