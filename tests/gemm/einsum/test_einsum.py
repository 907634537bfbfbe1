"""`nk.einsum` against NumPy's plain loops, and what its plans launch."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import numbakern as nk
from tests.support.checks import assert_close, epsilon, random, wide
from tests.support.strategies import assert_same, seeded, twins

on_host = pytest.mark.targets("numpy", gpu=False)
planning = pytest.mark.targets("sm_90", gpu=False)
LENGTHS = {"a": 3, "b": 2, "i": 12, "j": 20, "k": 8, "l": 5}


@st.composite
def calls(draw, dtypes):
    """Subscripts with repeated letters, ellipses and axes that broadcast, and twins for them."""
    lengths = {letter: draw(st.sampled_from([0, 1, *[2, 3, 4] * 4])) for letter in "ijkZ"}
    terms, operands = draw(st.lists(st.text("ijkZ", max_size=3), min_size=1, max_size=4)), []
    for number, term in enumerate(terms):
        single = draw(st.sampled_from("ijkZ    "))
        batch = draw(st.sampled_from([(), (), (2,), (3, 1)]))
        shape = batch + tuple(1 if letter == single else lengths[letter] for letter in term)
        operands.append(draw(twins(shape, draw(st.sampled_from(dtypes)))))
        terms[number] = "..." * bool(batch) + term
    letters = "".join(draw(st.permutations(sorted(set("".join(terms)) - {"."}))))
    output = f"->{letters[: draw(st.integers(0, len(letters)))]}..." if draw(st.integers(0, 3)) else ""
    return ",".join(terms) + output, *zip(*operands, strict=True)


def assert_as_loops(subscripts, hosts, arrays):
    got, dtype = nk.einsum(subscripts, *arrays), np.result_type(*hosts)
    if dtype.kind in "biu":
        assert_same(got, np.einsum(subscripts, *hosts))
    else:
        bound = 8 * epsilon(dtype) * np.einsum(subscripts, *(abs(wide(x)) for x in hosts))
        assert got.dtype == dtype and got.shape == bound.shape
        assert (abs(wide(got) - np.einsum(subscripts, *map(wide, hosts))) <= bound + 1e-7 * (dtype == "f2")).all()


@on_host
@seeded(200)
@given(calls(["?", "i1", "u1", "i8", "f4", "f8", "c8"]))
def test_any_subscripts(backend, call):
    assert_as_loops(*call)


@pytest.mark.exhaustive
@seeded(40)
@given(calls(["f4"]) | calls(["?", "i1", "u1"]))
def test_any_subscripts_on_kernels(backend, call):
    assert_as_loops(*call)


def operands_of(rng, subscripts, dtypes):
    terms = subscripts.partition("->")[0].split(",")
    return [random(rng, [LENGTHS[c] for c in term], dtype) for term, dtype in zip(terms, dtypes * 4, strict=False)]


@pytest.mark.parametrize(
    ("subscripts", "dtypes"),
    [
        ("aij,ajk->kai", ["f4"]),
        ("iil,ij,j->j", ["f4"]),
        *(
            pytest.param(subscripts, dtypes, marks=pytest.mark.exhaustive)
            for subscripts in ("ij,jk,kl->li", "ij,ij->i", "ij,ij->j", "il,j->ji", "iij->i")
            for dtypes in (["?"], ["i1"], ["f2"], ["c8"], ["?", "i1", "f2"])
        ),
    ],
)
def test_kernels(backend, rng, subscripts, dtypes):
    hosts = operands_of(rng, subscripts, dtypes)
    assert_as_loops(subscripts, hosts, map(nk.asarray, hosts))


@planning
@pytest.mark.parametrize("subscripts", ["ij,jk", "ij,jk->ki", "ji,kj->ik", "aij,ajk->aik", "aij,kj", "ij,ij->i", "i,j"])
def test_a_plain_product_is_one_launch_with_no_copy(backend, rng, subscripts):
    plan = nk.explain(nk.einsum, subscripts, *operands_of(rng, subscripts, ["f4"]))
    assert len(plan.launches) == 1 and not plan.scratch_bytes


@planning
def test_the_order_avoids_a_large_intermediate(backend):
    tall, vector = nk.empty((4096, 8), "f4"), nk.empty(4096, "f4")
    assert nk.explain(nk.einsum, "ik,jk,j->i", tall, tall, vector).scratch_bytes < 2**16
    assert nk.explain(nk.einsum, "i,j,j,k,k,l,l->i", *[vector] * 7).scratch_bytes < 2**16


@pytest.mark.targets("numpy", exhaustive=["sm_90"])
def test_half_intermediates_do_not_overflow(backend):
    large, small = np.full((4, 4), 256, "f2"), np.full((4, 4), 2**-12, "f2")
    assert_same(nk.einsum("ij,jk,kl", large, large, small), np.full((4, 4), 256, "f2"))
    assert_same(nk.einsum("ij,ij->i", large, large * np.float16([1, -1, 1, -1])), np.zeros(4, "f2"))


@on_host
@pytest.mark.parametrize("subscripts", ["ij,ik->jk", "ij,ij->i", "ij,il->l"])
def test_host_arrays_are_streamed(backend, rng, subscripts):
    x = random(rng, (4096, 32), "f2")
    with nk.options(memory_limit=2**17):
        got = nk.einsum(subscripts, x, x)
    assert_close(got, np.einsum(subscripts, wide(x), wide(x)), epsilon("f2"))


@on_host
@seeded(60)
@given(calls(["f8", "c16"]))
def test_gradients(backend, call):
    """The function is linear in each operand, so moving one by `dx` moves the result by exactly its `einsum`."""
    (subscripts, hosts, _), rng = call, np.random.default_rng(0)
    y, pullback = nk.vjp(nk.einsum, subscripts, *hosts)
    dy = random(rng, y.shape, y.dtype)
    for own, (x, gradient) in enumerate(zip(hosts, pullback(dy)["operands"], strict=True)):
        dx = random(rng, x.shape, x.dtype)
        change = np.einsum(subscripts, *hosts[:own], dx, *hosts[own + 1 :])
        assert (gradient.shape, gradient.dtype) == (x.shape, x.dtype)
        np.testing.assert_allclose(np.vdot(gradient, dx).real, np.vdot(dy, change).real, 1e-9, 1e-9)


@on_host
def test_an_operand_of_integers_has_no_gradient(backend):
    gradients = nk.vjp(nk.einsum, "i,i", np.ones(2), [3, 4])[1](1.0)["operands"]
    assert gradients[0].tolist() == [3, 4] and gradients[1] is None


@on_host
@pytest.mark.parametrize(
    ("subscripts", "message"),
    [
        ("ij", "a term for each of the 2"),
        ("i,jk", r"each of the 2 axes of operands\[0\]"),
        ("i1,jk", "terms of letters"),
        ("i..j,jk", "terms of letters"),
        ("ij,kl->ii", "all differ"),
        ("ij,kl->m", "belong to an operand"),
        ("...j,kl->j", "'...' in the result"),
        ("ij,jk", r"operands\[1\] has shape \(2, 3\); expected 3 along axis 0"),
        ("ii,jk", r"operands\[0\] has shape \(2, 3\); expected 2 along axis 1"),
    ],
)
def test_bad_subscripts(backend, subscripts, message):
    with pytest.raises(ValueError, match=message):
        nk.einsum(subscripts, np.ones((2, 3)), np.ones((2, 3)))
