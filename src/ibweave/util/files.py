"""Reads user-written text files, and writes files atomically and durably."""

import os
from collections.abc import Iterable
from pathlib import Path

from ibweave.util.errors import FileError

MAX_TEXT_CHARACTERS = 64 << 20  # a topology of 49,151 LIDs is about half this size


def get_state_directory() -> Path:
    return Path(os.environ.get("OSM_CACHE_DIR") or "/var/cache/opensm").absolute()


def is_absent(path: Path) -> bool:
    """Return whether `path` does not exist. A broken symlink or an unsearchable directory is an error, so False."""
    try:
        path.lstat()
    except (OSError, ValueError) as error:
        return isinstance(error, FileNotFoundError)
    return False


def read_text(path: Path, limit: int = MAX_TEXT_CHARACTERS) -> str:
    """Return the file's text, without a byte-order mark and with newlines normalized."""
    try:
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            text = file.read(limit + 1)
    except OSError as error:
        raise FileError(
            path, None, f"cannot be read ({error.strerror})", "Check the path and its permissions"
        ) from error
    if len(text) > limit:
        raise FileError(path, None, f"exceeds the size limit of {limit >> 20} MiB", "Check that it is the right file")
    if "\0" in text:
        raise FileError(path, None, "is binary or UTF-16, not plain text", "Save it as UTF-8")
    return text


def replace_file(path: Path, content: bytes | Iterable[bytes], mode: int = 0o644) -> None:
    """Replace `path` atomically: after a power failure or ENOSPC, it has the complete old or new content."""
    temporary_path = path.with_name(f".{path.name}.new")
    try:
        temporary_path.unlink(missing_ok=True)
        with open(temporary_path, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.writelines([content] if isinstance(content, bytes) else content)
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)
    directory_descriptor = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(directory_descriptor)
    finally:
        os.close(directory_descriptor)
