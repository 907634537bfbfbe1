"""Device code for caches of fp8."""

from numbakern.attention.kv_scales import KVScale
from numbakern.base import dtypes
from numbakern.compiler.language import at, device
from numbakern.tiles.elements import Elements

_SINGLE = Elements(dtypes.FLOAT32)


@device
def scale_of(scale: KVScale, kv_head: int) -> float:
    return _SINGLE.read(at(scale.heads, kv_head)) if scale.heads.address else scale.number
