"""The host memory that a call takes."""

import tracemalloc


def with_peak(call):
    """The call's result, and the most bytes that it held at once. A first call fills any caches."""
    call()
    tracemalloc.start()
    try:
        return call(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
