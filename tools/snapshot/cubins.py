"""What a compiled kernel is, apart from its name."""

import hashlib
import re
import struct
from collections.abc import Iterator
from typing import Any

from numbakern.base.launch import Binary

_HASHED = re.compile(r"\.text|\.nv\.constant\d+|\.nv\.global\.init")
_DIRECTIVES = re.compile(r"\.(?:maxntid|reqntid|minnctapersm|maxnreg|reqnctapercluster)[ \d,]*")
_NOP = 0x918
"""The low 12 bits of the instruction that pads a kernel. From Turing on, each instruction has 16 bytes."""


def describe(binary: Binary) -> dict[str, Any]:
    """The hash covers the code, the constants, the parameters' sizes and the launch bounds, and no symbol's name."""
    sections = sorted((kind[0], data) for name, data in _sections(binary.cubin) if (kind := _HASHED.match(name)))
    resources, sizes = binary.resources, [struct.calcsize(code) for code in binary.parameters]
    hashed = sections, sizes, _DIRECTIVES.findall(binary.ptx), resources.registers, resources.static_shared_bytes
    code = b"".join(data for kind, data in sections if kind == ".text")
    return {
        "hash": hashlib.sha256(repr(hashed).encode()).hexdigest()[:16],
        "registers": resources.registers,
        "spills": resources.spilled_bytes,
        "stack": resources.stack_bytes,
        "instructions": sum(opcode & 0xFFF != _NOP for (opcode,) in struct.iter_unpack("<H14x", code)),
    }


def _sections(elf: bytes) -> Iterator[tuple[str, bytes]]:
    """The name and the contents of each section of a 64-bit ELF file."""
    table, header_bytes, count, names_index = struct.unpack_from("<Q10xHHH", elf, 0x28)
    headers = [struct.unpack_from("<I20xQQ", elf, table + index * header_bytes) for index in range(count)]
    names = headers[names_index][1]
    for name, start, size in headers:
        yield elf[names + name : elf.index(0, names + name)].decode(), elf[start : start + size]
