"""What a `Program` records, with no device."""

import numpy as np
import pytest

from numbakern.base import hardware
from numbakern.base.options import Options
from numbakern.call import copies
from numbakern.call.program import Program

BYTE = np.dtype("u1")


@pytest.mark.parametrize("nbytes", [256, 4096])
def test_reused_scratch_lies_over_what_is_spent_and_under_nothing_later(nbytes):
    program = Program(hardware.H100, Options(), scratch_slot=0)
    program.scratch((512,), BYTE)
    start, spent = program.scratch_bytes, program.scratch((1024,), BYTE)
    with program.reusing_scratch(start):
        assert program.scratch((nbytes,), BYTE).offset == spent.offset == 512
    assert program.scratch((1,), BYTE).offset == 512 + max(nbytes, 1024)


def test_only_the_next_launch_forgoes_starting_early():
    program = Program(hardware.H100, Options(), scratch_slot=0)
    view = program.scratch((16,), BYTE)
    copies.fill(program, view)
    program.forgo_early_launch()
    copies.fill(program, view)
    copies.fill(program, view)
    assert [launch.geometry.early for launch in program.launches] == [True, False, True]
