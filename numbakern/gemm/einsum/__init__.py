"""`einsum`, lowered to matrix products, sums and elementwise products."""
