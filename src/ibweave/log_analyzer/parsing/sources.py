"""Reads plain, compressed or piped log files as blocks of complete lines."""

import bz2
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from compression import zstd
from pathlib import Path

from ibweave.util.errors import FileError

BLOCK_BYTES = 1 << 20
MAX_CONTROL_FRACTION = 0.03  # compressed data and programs have 10% or more
# The timestamps of a real log keep its compression ratio well below this. A smaller output is not checked.
MAX_COMPRESSION_RATIO = 500
UNCHECKED_BYTES = 32 << 20


class _CountingReader(io.RawIOBase):
    """Counts the bytes read from a file, which may be a pipe."""

    def __init__(self, file: io.BufferedReader) -> None:
        self._file = file
        self.byte_count = 0

    def read(self, size: int = -1) -> bytes:
        data = self._file.read(size)
        self.byte_count += len(data)
        return data


_DECOMPRESSORS: dict[bytes, Callable[..., io.BufferedIOBase]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
    b"\x28\xb5\x2f\xfd": zstd.open,
}
_CONTROL_CHARACTER = re.compile(rb"[\x01-\x07\x0e-\x1a\x1c-\x1f]")
_ROTATED_NAME = re.compile(r"(.*?)(?:\.(\d{1,4})|-(\d{8,10}))?(?:\.gz|\.bz2|\.xz|\.zst)?", re.DOTALL)


def parse_rotated_name(path: Path) -> tuple[str, float]:
    """Return the name of the log that `path` was rotated from, and a key that sorts its files oldest first."""
    match = _ROTATED_NAME.fullmatch(str(path))
    assert match
    log_name, generation, date = match.groups()
    return log_name, -1 - int(generation) if generation else int(date) if date else float("inf")


def read_blocks(file: io.BufferedReader, name: str, warn: Callable[[str], None]) -> Iterator[bytes]:
    partial_line = b""
    checked = False
    for data in _read_decompressed(file, name, warn):
        data = data.replace(b"\0", b"")  # copytruncate and power failures leave runs of NULs in a log
        if data and not checked:
            checked = True
            if len(_CONTROL_CHARACTER.findall(sample := data[: 1 << 16])) > MAX_CONTROL_FRACTION * len(sample):
                raise _build_binary_file_error(name)
        end = data.rfind(b"\n") + 1 or len(data)
        yield partial_line + data[:end]
        partial_line = data[end:]
    yield partial_line


def _read_decompressed(file: io.BufferedReader, name: str, warn: Callable[[str], None]) -> Iterator[bytes]:
    magic = file.peek(8)
    compressed = _CountingReader(file)
    stream = next(
        (decompress(compressed) for signature, decompress in _DECOMPRESSORS.items() if magic.startswith(signature)),
        file,
    )
    pending = bytearray()
    output_byte_count = 0
    try:
        while chunk := stream.read1(BLOCK_BYTES):
            output_byte_count += len(chunk)
            max_byte_count = max(UNCHECKED_BYTES, MAX_COMPRESSION_RATIO * compressed.byte_count)
            if stream is not file and output_byte_count > max_byte_count:
                cause = f"expands to more than {MAX_COMPRESSION_RATIO} times its size, which no SM log does"
                raise FileError(name, None, cause, "If it is a log, decompress it first")
            pending += chunk
            if len(pending) >= BLOCK_BYTES:
                yield bytes(pending)
                pending.clear()
    except (EOFError, OSError, lzma.LZMAError, zlib.error, zstd.ZstdError) as error:
        warn(f"{name} is corrupt or truncated, and was only partly read ({error})")
    yield bytes(pending)


def _build_binary_file_error(name: str) -> FileError:
    remedy = (
        "Use plain text, or text compressed with gzip, bzip2, xz or zstd. Convert other formats, as with journalctl"
    )
    return FileError(name, None, "is binary, not a log", remedy)
