from tests.bench.conftest import gpu_clock  # noqa: F401
