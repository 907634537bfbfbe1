"""When there is no room for a kernel's scratch memory, a kernel that needs less runs in its place."""

import numpy as np
import pytest

import numbakern as nk
from numbakern.base import options
from numbakern.call import copies
from numbakern.call.op import Op
from numbakern.call.view import Spec
from numbakern.dispatch.kernel import Kernel


class Plain(Kernel):
    name = "plain"

    def choose(self, problem, hardware):
        return None

    def launch(self, program, problem, config, operands):
        copies.copy(program, *operands)


class Hungry(Plain):
    """It writes zeros, so that a result shows which kernel ran."""

    name, scratch_hungry = "hungry", True

    def launch(self, program, problem, config, operands):
        program.scratch((problem,), np.dtype(np.uint8))
        copies.fill(program, operands[0])


COPY = Op(
    "copy",
    ("x",),
    lambda x, scratch: Spec(x.shape, x.dtype),
    lambda x, scratch: x,
    lambda program, y, x, scratch: program.dispatch((Hungry(), Plain()), scratch, (y, x)),
)
TOO_MUCH = 1 << 42


@pytest.fixture(autouse=True)
def _no_tuned_tables():
    with options.override(pins=()):
        yield


def test_a_hungry_kernel_runs_only_while_its_scratch_fits(backend):
    x = nk.asarray(np.arange(1, 9, dtype=np.float32))
    assert not nk.asnumpy(COPY(x, scratch=1024)).any()
    for out in (None, None, nk.zeros(8, np.float32)):  # the first call, and repeats
        np.testing.assert_array_equal(nk.asnumpy(COPY(x, scratch=TOO_MUCH, out=out)), nk.asnumpy(x))


def test_host_arrays_fall_back_within_the_memory_limit(backend):
    x = np.arange(1, 9, dtype=np.float32)
    np.testing.assert_array_equal(COPY(x, scratch=TOO_MUCH), x)
    with nk.options(memory_limit=1 << 16):
        np.testing.assert_array_equal(COPY(x, scratch=1 << 17), x)


def test_a_forced_kernel_does_not_step_aside(backend):
    with nk.options(kernel="hungry"), pytest.raises(nk.DeviceError, match="ut of memory"):
        COPY(nk.zeros(8, np.float32), scratch=TOO_MUCH)
