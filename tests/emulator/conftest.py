import pytest

from numbakern.base.options import options
from numbakern.runtime import backends


@pytest.fixture(params=["emulator:sm_90", pytest.param("cuda", marks=pytest.mark.gpu)])
def backend(request):
    """An instruction means the same on every target that has it, so one emulated target is enough here."""
    if request.param == "cuda" and (reason := backends.why_no_gpu()):
        pytest.skip(reason)
    with options(backend=request.param):
        yield request.param
