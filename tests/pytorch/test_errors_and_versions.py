"""How PyTorch hears of what our kernels do: the errors that they find, and the tensors that they overwrite."""

import pytest
import torch

import numbakern as nk
import numbakern.torch as nkt


@pytest.mark.targets("numpy", "sm_90", gpu=False)
def test_a_bad_index_in_a_cpu_tensor_raises_in_its_own_call(backend):
    x = torch.tensor([10.0, 20, 30])
    with pytest.raises(IndexError):
        nkt.take(x, torch.tensor([0, 3, 7]))
    assert nkt.take(x, torch.tensor([0, 2, 1])).tolist() == [10, 30, 20]


@pytest.mark.gpu
@pytest.mark.parametrize("then", [nkt.relu, lambda x: nk.synchronize()], ids=["an op", "synchronize"])
def test_a_bad_index_in_a_cuda_tensor_raises_once_and_later(then):
    x = torch.tensor([10.0, 20, 30], device="cuda")
    nkt.take(x, torch.tensor([0, 3, 7], device="cuda"))
    torch.cuda.synchronize()
    with pytest.raises(IndexError):
        then(x)
    assert nkt.take(x, torch.tensor([0, 2, 1], device="cuda")).tolist() == [10, 30, 20]
    nk.synchronize()


@nk.elementwise
def halved(x):
    return x / 2


def clear(i, x):
    x[0, 0, i, 0] = 0


def subtract_one(w):
    view = nk.asarray(w)
    view -= 1


def check_version_error(device, write):
    x, w = torch.ones(4, device=device, requires_grad=True), torch.ones(1, 1, 4, 4, device=device)
    y = (x * w).sum()
    nk.relu(w)
    assert torch.autograd.grad(y, x, retain_graph=True)[0].tolist() == [4] * 4
    write(w)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.backward()


@pytest.mark.targets("numpy", exhaustive=["sm_90"])
@pytest.mark.parametrize(
    "write",
    [
        pytest.param(lambda w: nk.relu(w, out=w), id="out"),
        pytest.param(lambda w: nk.relu(w[..., :2], out=w[..., 2:]), id="a view as out"),
        pytest.param(lambda w: nk.rms_norm(w, return_sum=True, out=(w.clone(), w)), id="a tuple as out"),
        pytest.param(lambda w: nk.append_kv(w.clone(), w, w[:, :, :1] * 2, w[:, :, :1] * 2, [0]), id="append_kv"),
        pytest.param(lambda w: halved(w, out=w), id="elementwise"),
        pytest.param(lambda w: nk.parallel_for(4, clear, w), id="parallel_for"),
    ],
)
def test_autograd_notices_what_numbakern_writes(device, write):
    check_version_error(device, write)


@pytest.mark.gpu
@pytest.mark.parametrize("write", [lambda w: nk.asarray(w).__setitem__(..., 2), subtract_one], ids=["=", "-="])
def test_autograd_notices_a_write_through_an_array(write):
    """Only a CUDA tensor is viewed by `asarray`."""
    check_version_error("cuda", write)


def copy_first(i, source, targets, flip):
    row = targets[1][0] if flip else targets[0][0]
    row[0, 0, i] = source[0, 0, 0, i]


@pytest.mark.targets("numpy", exhaustive=["sm_90"])
def test_a_users_kernel_changes_only_the_versions_of_what_it_may_write(device):
    source, *targets = (torch.ones(1, 1, 4, 4, device=device) for _ in range(4))
    nk.parallel_for(4, copy_first, source, tuple(targets), False)
    assert [each._version for each in (source, *targets)] == [0, 1, 1, 0]
