"""The backward kernels, which recompute the softmax from the statistics that the forward pass saved."""
