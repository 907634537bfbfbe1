"""What the property tests share."""

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st


def seeded(examples):
    return settings(
        max_examples=examples, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
    )


@st.composite
def layouts(draw, most_axes=4):
    """A shape, and a function that takes a sliced and transposed view of an array of that shape."""
    shape = draw(st.lists(st.sampled_from([1, 2, 3, 4, 8, 13, 40]), max_size=most_axes))
    steps = st.sampled_from([slice(None), slice(None), slice(None, None, -1), slice(None, None, 2), slice(-3, None)])
    key = (*(draw(steps) for _ in shape), ...)
    order = draw(st.permutations(range(len(shape))))
    return tuple(shape), lambda x: x[key].transpose(order)
