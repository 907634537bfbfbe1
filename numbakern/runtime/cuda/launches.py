"""Loaded kernels, and launches whose arguments are packed once.

Numba's own launcher takes 50 µs a call, and `cuda.core`'s takes no raw bytes and at most 48 KiB of shared memory.
"""

import collections
import ctypes
from collections.abc import Sequence
from typing import Any

from cuda.bindings import driver as cu

from numbakern.base.launch import Argument, Binary, Geometry, Pointer, TensorLayout
from numbakern.runtime.cuda import driver
from numbakern.runtime.cuda.context import Context
from numbakern.runtime.cuda.driver import checked
from numbakern.runtime.cuda.releases import Deferred
from numbakern.runtime.streams import LEGACY

_ELEMENTS = {1: "UINT8", 2: "UINT16", 4: "UINT32", 8: "UINT64"}
_SWIZZLES = {0: "NONE", 32: "32B", 64: "64B", 128: "128B"}
_MAP_BYTES = 128
_PROMOTION = cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B
"""On an H200, 256 bytes cost decoding 8%, and none gained nothing."""


class Module(Deferred):
    """A binary on one GPU."""

    def __init__(self, context: Context, binary: Binary, shared_per_block: int) -> None:
        self._context = context
        self._handle = checked(cu.cuModuleLoadData(binary.cubin))
        self.function = checked(cu.cuModuleGetFunction(self._handle, binary.name.encode()))
        limit = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        checked(cu.cuFuncSetAttribute(self.function, limit, shared_per_block - binary.resources.static_shared_bytes))

    def release(self) -> None:
        if hasattr(self, "_handle"):
            with self._context.current():
                cu.cuModuleUnload(self._handle)  # it waits for the kernel's launches


class _TensorMap:
    """Encoded at the first launch. After that only its address is replaced, which is five times quicker."""

    def __init__(self, pointer: Pointer) -> None:
        self._pointer, self._address = pointer, 0
        self._room = ctypes.create_string_buffer(2 * _MAP_BYTES)
        self.bytes = (ctypes.c_char * _MAP_BYTES).from_buffer(self._room, -ctypes.addressof(self._room) % _MAP_BYTES)
        self._map = cu.CUtensorMap(_ptr=ctypes.addressof(self.bytes))

    def point_at(self, addresses: Sequence[int]) -> None:
        slot, offset, layout = self._pointer
        address = addresses[slot] + offset
        if not self._address:
            assert layout is not None
            encoded = _encode(address, layout)
            ctypes.memmove(self.bytes, encoded.getPtr(), _MAP_BYTES)
        elif address != self._address:
            checked(cu.cuTensorMapReplaceAddress(self._map, address))
        self._address = address


class _Packed:
    """A launch's arguments and configuration, as the driver reads them."""

    def __init__(self, geometry: Geometry, arguments: Sequence[Argument]) -> None:
        self.config = _configure(geometry)
        self.stream = 0
        self.addresses: Sequence[int] | None = None
        self._cells: list[tuple[Any, int, int]] = []
        self._maps: list[_TensorMap] = []
        self._values = [self._hold(argument) for argument in arguments]
        self._table = (ctypes.c_void_p * len(arguments))(*map(ctypes.addressof, self._values))
        self.parameters = ctypes.addressof(self._table)

    def _hold(self, argument: Argument) -> Any:
        if not isinstance(argument, Pointer):
            return ctypes.create_string_buffer(argument, len(argument))
        if argument.layout is None:
            cell = ctypes.c_uint64()
            self._cells.append((cell, argument.slot, argument.offset))
            return cell
        self._maps.append(tensor_map := _TensorMap(argument))
        return tensor_map.bytes

    def point_at(self, addresses: Sequence[int]) -> None:
        for cell, slot, offset in self._cells:
            cell.value = addresses[slot] + offset
        for tensor_map in self._maps:
            tensor_map.point_at(addresses)
        self.addresses = addresses


class BoundLaunch:
    """A launch that lacks only its addresses. If they did not change since the last call, they are not written again.

    The driver reads the arguments with the GIL released, so a call takes them for itself, and one that finds none idle
    packs more. That is quicker than a lock. A call that is interrupted drops its own, which may be half written.
    """

    def __init__(self, module: Module, geometry: Geometry, arguments: Sequence[Argument]) -> None:
        self._module, self._geometry, self._arguments = module, geometry, arguments
        self._idle = collections.deque([_Packed(geometry, arguments)])

    def launch(self, addresses: Sequence[int], stream: int) -> None:
        try:
            packed = self._idle.pop()
        except IndexError:
            packed = _Packed(self._geometry, self._arguments)
        if addresses != packed.addresses:
            packed.point_at(addresses)
        if stream != packed.stream:
            packed.config.hStream, packed.stream = stream or LEGACY, stream
        (status,) = cu.cuLaunchKernelEx(packed.config, self._module.function, packed.parameters, 0)
        self._idle.append(packed)
        if status:
            raise driver.failure(status)


def _configure(geometry: Geometry) -> Any:
    config = cu.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = geometry.grid
    config.blockDimX, config.blockDimY, config.blockDimZ = geometry.block
    config.sharedMemBytes, config.hStream = geometry.shared_bytes, LEGACY
    attributes = []
    if geometry.cluster > 1:
        attributes.append(cluster := cu.CUlaunchAttribute())
        cluster.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        size = cluster.value.clusterDim
        size.x, size.y, size.z = geometry.cluster, 1, 1
    if geometry.early:
        attributes.append(early := cu.CUlaunchAttribute())
        early.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        early.value.programmaticStreamSerializationAllowed = 1
    if attributes:
        config.attrs, config.numAttrs = attributes, len(attributes)
    return config


def _encode(address: int, layout: TensorLayout) -> Any:
    element = "TFLOAT32" if layout.round_to_tf32 else _ELEMENTS[layout.itemsize]
    return checked(
        cu.cuTensorMapEncodeTiled(
            getattr(cu.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{element}"),
            len(layout.shape),
            address,
            [cu.cuuint64_t(extent) for extent in layout.shape],
            [cu.cuuint64_t(stride) for stride in layout.strides or (0,)],
            [cu.cuuint32_t(extent) for extent in layout.box],
            [cu.cuuint32_t(1)] * len(layout.shape),
            cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            getattr(cu.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{_SWIZZLES[layout.swizzle]}"),
            _PROMOTION,
            cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    )
