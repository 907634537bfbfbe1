"""A call that has nothing to compute still checks its `cu_seqlens`."""

import numpy as np
import pytest

import numbakern as nk
from tests.hardening.catalogue import each_op, resident

pytestmark = pytest.mark.targets("sm_90", "numpy")


@each_op(lambda op: op.keeps_state and op.name != "linear_recurrence")
@pytest.mark.parametrize("empty", ["tokens", "channels"])
def test_bad_borders_with_no_result(backend, op, empty):
    arrays = op.inputs(np.float32, B=1, T=0 if empty == "tokens" else 2)
    if empty == "channels":
        axis = next(iter(op.arrays.values())).axes[2]
        arrays = op.inputs(np.float32, B=1, T=2, **{axis: 0})
    with pytest.raises(ValueError, match=f"{op.function.__name__}: cu_seqlens holds 3"):
        op.function(**resident(arrays), cu_seqlens=nk.asarray([0, 3]))
        nk.synchronize()
    assert not op.function(**resident(arrays), cu_seqlens=nk.asarray([0, 0])).size
    nk.synchronize()
