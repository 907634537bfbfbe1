"""A quantized array as a kernel's parameter, and the compile-time traits with which it is read."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from numbakern.call import copies
from numbakern.call.program import Program
from numbakern.compiler.parameters import I32, Address, FastDivmod, divmod_by
from numbakern.quantization.formats import Format
from numbakern.quantization.scheme import Parts, Scheme


class QTensor(NamedTuple):
    """The parts, all contiguous, and their `Scheme`. Kernels number the rows straight through all the matrices."""

    codes: Address
    scales: Address
    zeros: Address
    global_scale: Address
    high_codes: Address
    block_scales: Address
    columns: I32
    matrix_rows: FastDivmod
    group_rows: FastDivmod
    group_columns: FastDivmod
    scale_rows: FastDivmod
    scale_columns: FastDivmod
    """One matrix has `scale_rows` by `scale_columns` groups."""


def qtensor(parts: Parts, scheme: Scheme) -> QTensor:
    """The argument for views that are contiguous and aligned."""
    return QTensor(
        **{name: 0 if part is None else part.address for name, part in parts._asdict().items()},
        columns=scheme.shape[-1],
        matrix_rows=divmod_by(scheme.stack[1]),
        group_rows=divmod_by(scheme.group[0]),
        group_columns=divmod_by(scheme.group[1]),
        scale_rows=divmod_by(scheme.groups[1]),
        scale_columns=divmod_by(scheme.groups[2]),
    )


def contiguous_parts(program: Program, parts: Parts) -> Parts:
    """The same views, or copies of those that `qtensor` cannot take."""
    return Parts(*(part and copies.contiguous(program, part) for part in parts))


@dataclass(frozen=True)
class CodeTraits:
    """What a `Decoder` or an `Encoder` is compiled for. A *vector* is a thread's neighbouring elements of one row."""

    format: Format
    vec_size: int
    """A vector has 4, 8, 16 or 32 elements, or more if only its scales are read."""
    scale_vec_size: int
    """So many neighbours in a vector are sure to share a scale."""
    multirow: bool
    """Whether a group has several rows."""
    ragged: bool
    """Whether a row's last vector is short."""
    row_alignment: int
    """Each row of codes starts on so many bytes, up to 4. It matters only if rows are ragged."""


def code_traits(scheme: Scheme, vec_size: int) -> CodeTraits:
    (group_rows, group_columns), columns = scheme.group, scheme.shape[-1]
    scale_vec_size = vec_size if group_columns >= columns else math.gcd(vec_size, group_columns)
    ragged = columns % vec_size != 0
    alignment = math.gcd(scheme.specs.codes.shape[-1], 4) if ragged else 4
    return CodeTraits(scheme.format, vec_size, scale_vec_size, group_rows > 1, ragged, alignment)
