"""The instructions, a group to a module. Importing a module enters its instructions in the opcode table."""

from numbakern.emulator.instructions import (  # noqa: F401
    atomics,
    barriers,
    comparisons,
    conversions,
    cp_async,
    floats,
    integers,
    load_store,
    logic,
    mbarriers,
    miscellaneous,
    mma,
    moves,
    tma,
    warp_level,
    wgmma,
)
