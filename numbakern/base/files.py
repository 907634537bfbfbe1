"""Where the library keeps files, and how it writes them."""

import contextlib
import os
import secrets
import stat
from pathlib import Path

import platformdirs

_LONGEST_STEM = 200
"""The bytes of a file's name that its draft's name repeats. File systems allow 255 in all."""


def user_path(path: str | os.PathLike[str]) -> Path:
    """A path as a user gave it, with a leading `~` read as a shell reads it."""
    return Path(os.path.expanduser(path))


def cache_directory() -> Path:
    """`NUMBAKERN_CACHE_DIR`, or the platform's usual place for caches."""
    return user_path(os.environ.get("NUMBAKERN_CACHE_DIR") or platformdirs.user_cache_dir("numbakern"))


def write_atomically(path: Path, *parts: bytes | memoryview) -> None:
    """Replace the file that `path` leads to, whole: a reader, or a crash, sees the old contents or the new ones.

    Symbolic links stay, and so do the file's mode, group and owner. A pipe or a device is written, not replaced.
    """
    try:
        old = path.stat()
    except FileNotFoundError:
        old = None
    try:
        if old is None or stat.S_ISREG(old.st_mode):
            _replace(path.resolve(), old, parts)
        else:
            with path.open("wb") as file:
                file.writelines(parts)
    except OSError as error:
        if error.errno is None:
            raise
        raise OSError(error.errno, error.strerror, str(path)) from None  # it would name the draft, or no file


def _replace(target: Path, old: os.stat_result | None, parts: tuple[bytes | memoryview, ...]) -> None:
    stem = os.fsencode(target.name)[:_LONGEST_STEM].decode(errors="ignore")
    draft = target.with_name(f".{stem}.{secrets.token_hex(6)}.tmp")
    try:
        # Nobody else can open the draft of an existing file before it has that file's permissions.
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, 0o600 if old else 0o666)) as file:
            file.writelines(parts)
            file.flush()
            if old:
                _copy_permissions(old, draft)
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def _copy_permissions(old: os.stat_result, draft: Path) -> None:
    """Only root may give a file away, and some file systems have neither owners nor modes."""
    if hasattr(os, "chown"):
        with contextlib.suppress(OSError):
            os.chown(draft, -1, old.st_gid)
            os.chown(draft, old.st_uid, -1)
    with contextlib.suppress(OSError):
        draft.chmod(stat.S_IMODE(old.st_mode))
