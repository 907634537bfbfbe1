"""The ways to multiply by a quantized weight."""
