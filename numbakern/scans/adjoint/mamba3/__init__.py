"""What Mamba-3 adds around the core: its rotation, and the token that its state holds."""
