"""The short causal convolution, one filter for each channel, that comes before a scan."""
