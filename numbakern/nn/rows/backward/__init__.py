"""The backward pass of the norms and softmax."""
