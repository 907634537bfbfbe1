"""One kernel to a file. `plans.py` launches them."""
