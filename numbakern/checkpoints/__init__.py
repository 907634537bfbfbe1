"""Reading other programs' checkpoints: GGUF files, and folders of safetensors. docs/checkpoints.md is the manual."""
