"""Planning the wide-key gradients."""
