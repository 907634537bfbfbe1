"""Multi-head latent attention, in its absorbed form: all heads share keys whose first entries are the values."""
