"""Our attention behind transformers' `attn_implementation`."""

from typing import Any

import torch

from numbakern.torch.library import FUNCTIONS

NAME = "numbakern"
_sdpa = FUNCTIONS["scaled_dot_product_attention"]


def register_with_transformers() -> None:
    """Let transformers' models take `attn_implementation="numbakern"`."""
    import transformers

    transformers.AttentionInterface.register(NAME, _attention)
    # Without a mask function of its own, an implementation is given no mask at all, and would attend to padding.
    transformers.AttentionMaskInterface.register(NAME, transformers.AttentionMaskInterface()["sdpa"])


def _attention(
    module: Any,
    query: Any,
    key: Any,
    value: Any,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    softcap: float | None = None,
    s_aux: Any = None,
    position_bias: Any = None,
    **_: Any,
) -> tuple[Any, None]:
    """The mask has the padding, the window and the cache's empty end. It is None where causality says it all."""
    if dropout:
        raise ValueError(f"attention dropout is {dropout}; expected 0. Call model.eval(), or set it to 0 in the config")
    causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    causal, keys = bool(causal and attention_mask is None and query.shape[2] > 1), key.shape[2]
    if causal:  # any further keys are a static cache's empty end, and ours counts positions from the last key
        keys = min(keys, query.shape[2])
    mask = None if attention_mask is None else attention_mask[..., :keys]
    if position_bias is not None:
        bias = position_bias[..., :keys]
        mask = (
            bias if mask is None else torch.where(mask, bias, -torch.inf) if mask.dtype == torch.bool else bias + mask
        )
    batch = torch.broadcast_shapes(query.shape[:1], key.shape[:1])
    q, k, v = (x.expand(*batch, -1, -1, -1) for x in (query, key[:, :, :keys], value[:, :, :keys]))
    y = _sdpa(q, k, v, causal=causal, mask=mask, scale=scaling, softcap=softcap, sinks=s_aux)
    return y.transpose(1, 2).contiguous(), None
