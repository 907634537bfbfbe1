"""Where the library keeps files, and how it writes them."""

import os
import secrets
from pathlib import Path

import platformdirs


def cache_directory() -> Path:
    """`NUMBAKERN_CACHE_DIR`, or the platform's usual place for caches."""
    return Path(os.environ.get("NUMBAKERN_CACHE_DIR") or platformdirs.user_cache_dir("numbakern")).expanduser()


def write_atomically(path: Path, *parts: bytes | memoryview) -> None:
    """Replace `path` whole: a reader, or a crash, sees the old contents or the new ones."""
    draft = path.with_name(f".{path.name}.{secrets.token_hex(6)}.tmp")
    try:
        with draft.open("xb") as file:
            file.writelines(parts)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
