"""The time to import the library in a new process, with NumPy loaded already."""


def timeraw_import() -> tuple[str, str]:
    return "import numbakern", "import numpy"
