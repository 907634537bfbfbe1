"""Planning the kernels of the wide-key ops."""
