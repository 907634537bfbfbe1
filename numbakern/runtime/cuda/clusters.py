"""Asking the driver how large a cluster may be."""

from cuda.bindings import driver as cu

from numbakern.base.hardware import Hardware
from numbakern.runtime.cuda.driver import checked

PORTABLE = 8
_SURELY_ENOUGH = 96
"""No card has over 12 GPCs, so with this many multiprocessors one of them has room for the portable size."""

_PROBE = b".version 7.8\n.target sm_90\n.address_size 64\n.visible .entry probe() { ret; }\n\0"


def largest(hardware: Hardware) -> int:
    """`Hardware.max_cluster`, for the GPU whose context is current."""
    if hardware.capability < (9, 0):
        return 1
    return PORTABLE if hardware.multiprocessors >= _SURELY_ENOUGH else ask(hardware)


def ask(hardware: Hardware) -> int:
    """The driver's answer for an empty kernel that takes all of a multiprocessor's shared memory."""
    module = checked(cu.cuModuleLoadData(_PROBE))
    try:
        probe = checked(cu.cuModuleGetFunction(module, b"probe"))
        limit = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        checked(cu.cuFuncSetAttribute(probe, limit, hardware.shared_per_block))
        config = cu.CUlaunchConfig()
        config.gridDimX, config.blockDimX, config.sharedMemBytes = PORTABLE, 32, hardware.shared_per_block
        config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1
        return max(1, min(int(checked(cu.cuOccupancyMaxPotentialClusterSize(probe, config))), PORTABLE))
    finally:
        cu.cuModuleUnload(module)
