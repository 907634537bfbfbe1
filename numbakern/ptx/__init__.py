"""One small typed function for each PTX instruction. Variants are generated, never spelled out."""
