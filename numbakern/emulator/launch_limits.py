"""What a card can launch: the shape of the grid, its resources, and the instructions that it has."""

import math
import re
from collections.abc import Sequence
from functools import cache

from numbakern.base.integers import round_up
from numbakern.emulator.faults import Violation
from numbakern.emulator.launch import SHARED_START, Launch
from numbakern.emulator.ptx_types import WARP

REGISTER_GRANULARITY = 8
_MAX_GRID = (2**31 - 1, 65535, 65535)
_MAX_BLOCK = (1024, 1024, 64)
_MAX_THREADS = 1024
_MAX_CLUSTER = 8
_MAX_STATIC_SHARED = 48 << 10
_REGISTERS_PER_MULTIPROCESSOR = 1 << 16
_BLOCKS_PER_MULTIPROCESSOR = 16  # the least of any supported card

_HOPPER_ONLY = re.compile(r"wgmma|setmaxnreg")
_INTRODUCED = {
    (9, 0): r"cluster|bulk|tensormap|^(mapa|getctarank|stmatrix|elect|griddepcontrol)|^fence\.proxy\.async"
    r"|^mbarrier.*(try_wait|_tx)|^(add|sub|mul|ex2|tanh|set|setp|atom|red)\..*bf16|^(atom|red)\..*\.v\d"
    r"|^mma.*m16n8.*f64",
    (8, 9): r"e4m3|e5m2",
    (8, 0): r"^(cp\.async|mbarrier|redux|createpolicy)|bf16|tf32|L2::(cache_hint|256B)|\.NaN|\.relu|^(min|max)\..*f16"
    r"|^cvt.*f16x2\.f32|^mma.*(m16n8k(16|32|64)|f64)",
}


def check_launch(launch: Launch, parameters: Sequence[bytes]) -> None:
    """Raise `Violation` if the driver would refuse this launch."""
    _check_shape(launch)
    _check_resources(launch)
    sizes, expected = [len(value) for value in parameters], [p.nbytes for p in launch.kernel.entry.parameters]
    if sizes != expected:
        raise Violation(f"it takes parameters of {expected} bytes, but was given {sizes}")
    hardware = launch.hardware
    for opcode, statement in launch.kernel.opcodes.items():
        if _introduced(opcode) > hardware.capability or (_HOPPER_ONLY.match(opcode) and not hardware.hopper):
            raise Violation(f"{hardware.architecture} lacks the instruction {statement}")


def resident_blocks(launch: Launch) -> int:
    """How many blocks the card can hold at once."""
    hardware, cluster = launch.hardware, launch.geometry.cluster
    reserved = SHARED_START if hardware.capability >= (8, 0) else 0
    per_multiprocessor = min(
        _BLOCKS_PER_MULTIPROCESSOR,
        hardware.threads_per_multiprocessor // round_up(launch.threads, WARP),
        hardware.shared_per_multiprocessor // max(1, launch.shared_bytes + reserved),
        _REGISTERS_PER_MULTIPROCESSOR // max(1, _block_registers(launch)),
    )
    return max(cluster, max(1, per_multiprocessor) * hardware.multiprocessors // cluster * cluster)


@cache
def _introduced(opcode: str) -> tuple[int, int]:
    return next((capability for capability, pattern in _INTRODUCED.items() if re.search(pattern, opcode)), (0, 0))


def _block_registers(launch: Launch) -> int:
    return round_up(launch.binary.resources.registers, REGISTER_GRANULARITY) * round_up(launch.threads, WARP)


def _check_shape(launch: Launch) -> None:
    geometry, directives = launch.geometry, launch.kernel.entry.directives
    for name, extent, limit in (("grid", geometry.grid, _MAX_GRID), ("block", geometry.block, _MAX_BLOCK)):
        if not all(1 <= length <= most for length, most in zip(extent, limit, strict=True)):
            raise Violation(f"its {name} is {extent}, but must lie between (1, 1, 1) and {limit}")
    most = min(_MAX_THREADS, math.prod(directives.get("maxntid", (_MAX_THREADS,))))
    if launch.threads > most:
        raise Violation(f"its block has {launch.threads} threads, but may have at most {most}")
    for directive, given in (("reqntid", tuple(geometry.block)), ("reqnctapercluster", (geometry.cluster, 1, 1))):
        if directive in directives and (*directives[directive], 1, 1)[:3] != given:
            raise Violation(f"it declares .{directive} {directives[directive]}, but was launched with {given}")
    largest = _MAX_CLUSTER if launch.hardware.capability >= (9, 0) else 1
    if not 1 <= geometry.cluster <= largest:
        raise Violation(f"its cluster has {geometry.cluster} blocks, but may have 1 to {largest}")
    if geometry.grid[0] % geometry.cluster:
        raise Violation(f"its grid {geometry.grid} is not a whole number of clusters of {geometry.cluster}")


def _check_resources(launch: Launch) -> None:
    static, most = launch.kernel.static_shared_bytes, launch.hardware.shared_per_block
    if static > _MAX_STATIC_SHARED:
        raise Violation(f"it has {static} bytes of static shared memory, but may have at most {_MAX_STATIC_SHARED}")
    if launch.geometry.shared_bytes < 0 or launch.shared_bytes > most:
        raise Violation(f"it asks for {launch.shared_bytes} bytes of shared memory, but may have 0 to {most}")
    if _block_registers(launch) > _REGISTERS_PER_MULTIPROCESSOR:
        raise Violation(
            f"its block needs {_block_registers(launch)} registers, but may have {_REGISTERS_PER_MULTIPROCESSOR}"
        )
