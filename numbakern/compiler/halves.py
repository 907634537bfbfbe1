"""The element types of float16 and bfloat16 arrays in a user's kernel: 16 bits in memory, and float32 once read.

Numba's own half types link in C++. These need only a data model, whose two forms are converted at each access.
"""

from typing import Any

from llvmlite import ir
from numba.cuda import types
from numba.cuda.datamodel import models
from numba.cuda.extending import register_model
from numba.cuda.typeconv import Conversion

_BITS, _WORD, _FLOAT = ir.IntType(16), ir.IntType(32), ir.FloatType()


class StoredHalf(types.Float):
    def __init__(self, stored: str) -> None:
        super().__init__("float32")
        self.name, self.stored = f"{stored}_as_float32", stored

    def __str__(self) -> str:
        """Numba finds a number's NumPy dtype by this."""
        return "float32"

    def can_convert_to(self, context: Any, other: Any) -> Any:
        return Conversion.promote if other == types.float32 else context.can_convert(types.float32, other)

    def can_convert_from(self, context: Any, other: Any) -> Any:
        return Conversion.unsafe if isinstance(other, types.Integer | types.Float | types.Boolean) else None

    def unify(self, context: Any, other: Any) -> Any:
        return context.unify_pairs(types.float32, other)


def _convert(builder: Any, text: str, constraints: str, value: Any, result: Any) -> Any:
    return builder.call(ir.InlineAsm(ir.FunctionType(result, [value.type]), text, constraints), [value])


@register_model(StoredHalf)
class _StoredHalfModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: StoredHalf) -> None:
        super().__init__(manager, kind, _FLOAT)

    def get_data_type(self) -> Any:
        return _BITS

    def from_data(self, builder: Any, bits: Any) -> Any:
        if self.fe_type.stored == "float16":
            return _convert(builder, "cvt.f32.f16 $0, $1;", "=f,h", bits, _FLOAT)
        return builder.bitcast(builder.shl(builder.zext(bits, _WORD), _WORD(16)), _FLOAT)

    def as_data(self, builder: Any, value: Any) -> Any:
        if self.fe_type.stored == "float16":
            return _convert(builder, "cvt.rn.f16.f32 $0, $1;", "=h,f", value, _BITS)
        word = builder.bitcast(value, _WORD)  # to the nearest, ties to even, in a way that sm_75 has too
        odd = builder.and_(builder.lshr(word, _WORD(16)), _WORD(1))
        rounded = builder.trunc(builder.lshr(builder.add(builder.add(word, _WORD(0x7FFF)), odd), _WORD(16)), _BITS)
        return builder.select(builder.fcmp_unordered("uno", value, value), _BITS(0x7FFF), rounded)
