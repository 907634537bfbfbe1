"""Seeing what a call would do, without running it."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from numbakern.base import options
from numbakern.base.dtypes import UINT8, as_dtype
from numbakern.base.hardware import Hardware
from numbakern.call import aliasing, blocking, results
from numbakern.call.op import ASSIGN, Op, Operands, Planned, device_of
from numbakern.call.program import KernelLaunch, Program
from numbakern.compiler.cache import Request
from numbakern.dispatch.selection import Choice
from numbakern.runtime.array import Array, Signature, bounds, dense_layout


@dataclass(frozen=True)
class Explanation:
    """The plan of one call."""

    kernel: str
    """The name that `nk.options(kernel=...)` takes. It is `"numpy"` on that back end, and `""` if nothing is to do."""
    config: Any = None
    declined: dict[str, str] = field(default_factory=dict)
    """For each kernel that was passed over, why."""
    launches: tuple[str, ...] = ()
    """Each launch's kernel id, with repacking, reductions, and the copies that `out` or an overlap calls for."""
    scratch_bytes: int = 0
    blocks: int = 1
    """The blocks that a call on host arrays is streamed in. The other fields then describe the first of them."""
    _main: KernelLaunch | None = field(default=None, repr=False, compare=False)

    @property
    def ptx(self) -> str:
        """The chosen kernel's PTX. Reading it compiles the kernel."""
        return self._main.binary().ptx if self._main else ""


def explain(op: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """The plan that `op(*args, **kwargs)` would follow. Nothing is run, and no data is read or moved.

    >>> a = np.ones((256, 256), np.float16)
    >>> with nk.options(backend="emulator:sm_90"):  # or on a GPU
    ...     nk.explain(nk.matmul, a, a).kernel
    'wgmma'
    """
    program, blocks = _planned(op, args, kwargs, None)
    if program is None or not program.launches:
        return Explanation("numpy" if program is None else "")
    launches = tuple(map(_name, (*program.before, *program.launches, *program.after)))
    scratch_bytes = program.scratch_bytes + program.temporary_bytes
    if not program.choices:
        main = program.launches[-1]
        return Explanation(_name(main), _config(main), {}, launches, scratch_bytes, blocks, main)
    choice, chosen = _main_choice(program)
    main = max(chosen or program.launches, key=lambda launch: _closeness(launch, choice))
    return Explanation(choice.kernel.name, choice.config, choice.declined, launches, scratch_bytes, blocks, main)


def _main_choice(program: Program) -> tuple[Choice, list[KernelLaunch]]:
    """The forced one, or else the last that is no part of another."""
    forced = program.options.kernel
    choice, span = max(
        zip(program.choices, program.spans, strict=True), key=lambda pair: (pair[0].kernel.name == forced, pair[1].stop)
    )
    return choice, program.launches[span]


def _closeness(launch: KernelLaunch, choice: Choice) -> tuple[bool, bool, bool]:
    """Ranks a choice's launches, so that its own kernel comes before the copies and reductions around it."""
    config, name = _config(launch), _name(launch)
    technique = choice.kernel.name.rpartition("_")[2]
    return choice.config in (config, getattr(config, "config", None)), technique in name, "copy" not in name


def program_of(
    op: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], hardware: Hardware | None = None
) -> Program | None:
    """Record the first op that `op` calls: for `hardware`, which need not be present, or else for the back end."""
    return _planned(op, args, kwargs, hardware)[0]


def _planned(
    op: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], hardware: Hardware | None
) -> tuple[Program | None, int]:
    """The program, and the number of blocks."""
    hardware = hardware or options.current.get().hardware
    try:
        with options.override(explaining=True, hardware=hardware):
            op(*args, **kwargs)
    except Planned as planned:
        program, call = planned.program, planned.call
        if program is None or call is None:
            return program, 1
        resident = [("x", x) for x in call.arrays if isinstance(x, Array)]
        if hardware is None and (schedule := blocking.schedule(call, device_of(resident))):
            return _joined(schedule.programs), schedule.count
        _add_copies(program, call.op, call.template, call.operands, call.targets)
        return program, 1
    raise TypeError(f"op is {op!r}; expected one of numbakern's ops")


def _joined(programs: Sequence[Program]) -> Program:
    """The programs of one block as one: the first that chooses a kernel, with the others' launches around it."""
    place = next((place for place, program in enumerate(programs) if program.choices), 0)
    joined = copy.copy(programs[place])
    joined.before = [launch for program in programs[:place] for launch in program.launches]
    joined.after = [launch for program in programs[place + 1 :] for launch in program.launches]
    return joined


def _add_copies(program: Program, op: Op, template: Any, operands: Sequence[Any], targets: Operands) -> None:
    """Give a program the copies that the op would make around it."""

    def copying(destination: Signature, source: Signature, nbytes: int) -> list[KernelLaunch]:
        program.temporary_bytes += nbytes
        _, assignment = ASSIGN.record(program.hardware, [destination, source], {}, program.options)
        return assignment.launches if assignment else []

    for index in aliasing.overwritten(op, operands):
        low, high = bounds(operands[index])
        span = ((high - low,), (1,), UINT8, low & 15)
        program.before += copying(span, span, high - low)
    layouts = [dense_layout(*spec) for _, spec, _ in results.leaves(template, None)]
    direct = aliasing.direct_targets(op, targets, [layout for layout, _ in layouts], operands)
    for target, taken, (layout, nbytes) in zip(targets, direct, layouts, strict=True):
        if isinstance(target, Array) and taken is None:
            program.after += copying(target._signature, layout, nbytes)
        elif isinstance(target, np.ndarray) and (dtype := as_dtype("out", target.dtype)) != layout[2]:
            program.after += copying(dense_layout(layout[0], dtype)[0], layout, target.nbytes)


def _config(launch: KernelLaunch) -> Any:
    return launch.source.config if isinstance(launch.source, Request) else None


def _name(launch: KernelLaunch) -> str:
    if not isinstance(launch.source, Request):
        return launch.source.name
    return launch.source.builder.id
