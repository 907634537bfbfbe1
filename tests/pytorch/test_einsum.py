"""`einsum`, whose operands are a starred parameter, under autograd, autocast and `torch.compile`."""

import pytest
import torch

import numbakern.torch as nkt

pytestmark = pytest.mark.targets("numpy", gpu=False)


def bilinear(x, weight, library=nkt):
    return library.einsum("...i,oij,...j->...o", x, weight, x)


@pytest.mark.parametrize("compiled", [False, True])
def test_results_and_gradients_are_pytorchs(backend, compiled):
    function = torch.compile(bilinear, backend="aot_eager", fullgraph=True, dynamic=True, disable=not compiled)
    for length in (5, 7):
        inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((length, 3), (2, 3, 3))]
        results = function(*inputs), bilinear(*inputs, torch)
        torch.testing.assert_close(*((y, *torch.autograd.grad(y.sin().sum(), inputs)) for y in results))


def test_autocast_casts_every_operand(backend):
    with torch.autocast("cpu", torch.bfloat16):
        assert bilinear(torch.ones(2, 3), torch.ones(2, 3, 3)).dtype == torch.bfloat16
