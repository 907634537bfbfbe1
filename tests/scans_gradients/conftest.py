from tests.scans.conftest import choose  # noqa: F401
