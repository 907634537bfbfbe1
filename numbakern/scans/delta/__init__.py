"""The gated delta rule and RWKV-7, whose writes depend on the state, and their triangular solve."""
