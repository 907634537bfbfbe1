"""What the kernels compile to, for cards that need not be present."""

import numpy as np
import pytest

import numbakern as nk
from numbakern.base.hardware import H100, KNOWN
from numbakern.call.explain import program_of
from numbakern.quantization.formats import FORMATS
from tests.quantization.samples import WRITTEN, random_bits
from tests.support.compiling import compiled, float64_arithmetic

X = np.empty((256, 8192), nk.bfloat16)


def cases(formats, usual):
    return [
        pytest.param(
            card,
            format,
            id=f"{card.architecture}-{format}",
            marks=() if card is H100 and format in usual else pytest.mark.exhaustive,
        )
        for card in KNOWN
        for format in formats
    ]


@pytest.mark.parametrize(("card", "format"), cases(WRITTEN, ["int8", "int4", "nvfp4"]))
def test_quantizers_load_whole_vectors(card, format):
    binaries = compiled(card, nk.quantize, X, format)
    readers = [binary for binary in binaries if "check_range" not in binary.name]
    assert "ld.global.v4.b32" in readers[0].ptx and "ld.global.v4.b32" in readers[-1].ptx
    if FORMATS[format].rule != "mean":  # which sums in float64 on purpose
        assert not any(map(float64_arithmetic, binaries))


@pytest.mark.parametrize(("card", "format"), cases(FORMATS, ["int8", "nvfp4"]))
def test_dequantizers_store_whole_vectors(rng, card, format):
    [binary] = compiled(card, nk.dequantize, random_bits(rng, format, (8, 512)), nk.bfloat16)
    assert "st.global.v4.b32" in binary.ptx
    assert not float64_arithmetic(binary)


@pytest.mark.parametrize("format", ["int4", "q4_0", "mxfp4"])
def test_the_range_check_takes_no_launch_of_its_own(format):
    assert len(program_of(nk.quantize, (X, format), {}, H100).launches) == 1


@pytest.mark.parametrize("group_size", [32, 128, (128, 128), "row"])
@pytest.mark.parametrize("columns", [576, 1001, 32768])
def test_a_local_scale_takes_one_pass(group_size, columns):
    x = np.empty((256, columns), nk.bfloat16)
    program = program_of(nk.quantize, (x, "fp8_e4m3"), {"group_size": group_size}, H100)
    assert (len(program.launches), program.scratch_bytes) == (1, 0)
