"""For each kernel: which problems it takes, its tiles, and its launches."""
