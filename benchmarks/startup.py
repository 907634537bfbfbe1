"""The time to import the library in a new process, with NumPy loaded already."""

from pathlib import Path

import numbakern


def timeraw_import() -> tuple[str, str]:
    root = str(Path(numbakern.__file__).parents[1])  # the new process does not inherit ASV_PYTHONPATH
    return "import numbakern", f"import numpy, sys; sys.path.append({root!r})"


timeraw_import.version = "1"
