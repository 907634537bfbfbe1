import pytest
import torch

import numbakern.torch as nkt


@pytest.mark.targets("numpy", "sm_90")
@pytest.mark.parametrize("return_lse", [False, True])
def test_huge_scores_share_their_weight(device, return_lse):
    q = torch.full((1, 1, 24, 64), 3000, dtype=torch.bfloat16, device=device)
    v = torch.ones_like(q, requires_grad=True)
    result = nkt.scaled_dot_product_attention(q, q, v, return_lse=return_lse)
    (result[0] if return_lse else result).sum().backward()
    torch.testing.assert_close(v.grad, torch.ones_like(v))
