"""Compile checks: what a call would launch on a card that need not be present."""

import re

from numbakern.call.explain import program_of


def compiled(hardware, op, *args, **kwargs):
    """The binaries of `op(*args, **kwargs)`, each checked to fit the card and to be free of slow surprises."""
    binaries = []
    for launch in program_of(op, args, kwargs, hardware).launches:
        binary = launch.binary()
        resources, (x, y, z) = binary.resources, launch.geometry.block
        assert binary.architecture == hardware.architecture
        assert (resources.spilled_bytes, resources.stack_bytes, resources.warnings) == (0, 0, ()), binary.name
        assert launch.geometry.shared_bytes + resources.static_shared_bytes <= hardware.shared_per_block
        assert resources.registers * x * y * z <= 65536
        assert not copies_accumulators_in_flight(binary), binary.name
        binaries.append(binary)
    return binaries


def copies_accumulators_in_flight(binary):
    """Whether a wgmma's floats go to integer registers before its group is committed, which ptxas may get wrong."""
    groups = re.findall(r"wgmma\.fence.*?wgmma\.commit_group", binary.ptx, re.DOTALL)
    accumulators = ({*re.findall(r"%f\d+", "".join(re.findall(r"mma_async\S* \{(.*?)\}", group)))} for group in groups)
    moved = (re.findall(r"mov\.b32\s+%r\d+, (%f\d+)", group) for group in groups)
    return any(floats.intersection(sources) for floats, sources in zip(accumulators, moved, strict=True))


def float64_arithmetic(binary):
    """The float64 instructions in a kernel. In one for narrower types, each is a missing `f32(...)`."""
    return re.findall(r"^\s*((?:add|sub|mul|fma|div|max|min|setp|cvt|neg|abs)\.\S*f64\S*)", binary.ptx, re.MULTILINE)
