"""The instructions, a group to a module. Importing a module enters its instructions in the table."""

from numbakern.emulator.instructions import (  # noqa: F401
    atomics,
    barriers,
    bits,
    bulk_copies,
    comparisons,
    conversions,
    copies,
    floats,
    integers,
    loads,
    matrices,
    mbarriers,
    moves,
    system,
    warps,
    wgmma,
)
