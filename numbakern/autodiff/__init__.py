"""Gradients: `vjp`, and the rule of each op. The backward kernels are with their families."""
