import pytest

import numbakern as nk
from tests.bench.simulated import simulated


@pytest.fixture
def gpu_clock():
    with nk.options(backend="numpy"), simulated() as stream:
        yield stream
