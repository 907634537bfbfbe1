"""Where the tests find pretrained models."""

import pytest


def downloaded(example):
    """The folder of an example's model, from Hugging Face or its cache."""
    pytest.importorskip("huggingface_hub")
    try:
        return example.find(example.MODEL)
    except OSError as error:
        pytest.skip(f"{example.MODEL} cannot be downloaded: {error}")
