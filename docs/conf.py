"""Sphinx's settings. The pages are Markdown that GitHub can show too, and the reference comes from the docstrings."""

import re
import sys
from pathlib import Path

from sphinx.application import Sphinx

sys.path.insert(0, str(Path(__file__).parents[1]))

import numbakern
import numbakern.numpy_api  # it gives Array the rest of its methods

project = "numbakern"
release = numbakern.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc"]

html_theme = "furo"
html_title = f"numbakern {release}"
html_show_copyright = False

myst_heading_anchors = 4  # the anchors that GitHub gives to headings
highlight_language = "none"
smartquotes = False  # a docstring quotes the strings that a parameter takes
default_role = "code"  # a docstring marks code as Markdown does
toc_object_entries_show_parents = "hide"

autodoc_typehints = "none"  # an array-like is `Any`, which tells a reader nothing
autodoc_preserve_defaults = True
autodoc_member_order = "groupwise"
autodoc_inherit_docstrings = False

# The site builds without PyTorch, so the modules that register operators with it are mocked too.
TORCH_MODULES = {path.stem for path in Path(numbakern.__file__).parent.glob("torch/[!_]*.py")}
DOCUMENTED = {"backward", "modules", "quantized", "transformers_attention"}
autodoc_mock_imports = ["torch", *(f"numbakern.torch.{name}" for name in sorted(TORCH_MODULES - DOCUMENTED))]


def as_restructured_text(app: Sphinx, kind: str, name: str, value: object, options: object, lines: list[str]) -> None:
    """Rewrite a docstring's plain conventions: a plural of code, an indented formula, and the name of a page."""
    text = "\n".join(lines)
    text = re.sub(r"`[^`]+`(?=(\w)?)", lambda code: code[0] + ("\\ " if code[1] else ""), text)
    text = re.sub(r":\n\n(?=    )", "::\n\n", text)
    text = re.sub(r"docs/([\w-]+)\.md", r":doc:`/\1`", text)
    lines[:] = text.split("\n")


def setup(app: Sphinx) -> None:
    app.connect("autodoc-process-docstring", as_restructured_text)
