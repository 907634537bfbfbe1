"""The backward pass of the activations."""
