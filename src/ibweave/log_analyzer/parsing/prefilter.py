"""Removes noise from a verbose log with array operations, so that Python code parses only the relevant lines.

Lines whose messages have the same start, ignoring numbers, share a *signature*. Each signature is parsed once. Only
*regular* records are removed: one arrow near the start of a line, then only indented lines up to the next such
record. Wrapped or concatenated records are left for `records` to parse.
"""

from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ibweave.log_analyzer.parsing.message_patterns import MessageTemplate
from ibweave.util.arrays import Guids, Ints, Rows

SIGNATURE_BYTES = 64
MAX_HEADER_BYTES = 64
CONTEXT_BYTES = 1 << 14
MAX_SIGNATURES = 50_000

_DIGITS_TO_ZERO = bytes.maketrans(b"123456789abcdefABCDEF", b"0" * 21)
_PREFIX_MASKS = np.tril(np.full((SIGNATURE_BYTES + 1, SIGNATURE_BYTES), 0xFF, np.uint8), -1).view(
    np.uint64
)  # by length
_HASH_MULTIPLIERS = np.random.default_rng(0).integers(1 << 63, size=SIGNATURE_BYTES // 8, dtype=np.uint64) * 2 + 1


class NoiseClass(NamedTuple):
    template: MessageTemplate
    is_context: bool  # keep it if a nearby record is kept, as for an SMP dump


class Prefilter:
    def __init__(self, classify_noise: Callable[[bytes], NoiseClass | None]) -> None:
        """`classify_noise` returns None for a line that must be kept."""
        self._classify_noise = classify_noise
        self._class_by_signature: dict[int, NoiseClass | None] = {}

    def filter_block(self, block: bytes) -> tuple[bytes, Counter[MessageTemplate]]:
        """Return `block` without its noise, and the number of removed records by template."""
        data = np.frombuffer(block + bytes(SIGNATURE_BYTES + 8), np.uint8)
        starts, arrows, line_ends, ends = _find_regular_records(data)
        signatures, samples, signature_ids = np.unique(
            _compute_signatures(data, arrows, line_ends), return_index=True, return_inverse=True
        )
        if len(self._class_by_signature) > MAX_SIGNATURES:
            self._class_by_signature.clear()
        for signature, sample in zip(signatures.tolist(), samples.tolist(), strict=True):
            if signature not in self._class_by_signature:
                self._class_by_signature[signature] = self._classify_noise(block[starts[sample] : line_ends[sample]])
        classes = [self._class_by_signature[signature] for signature in signatures.tolist()]

        dropped = np.array([noise is not None for noise in classes], np.bool_)[signature_ids]
        context = np.flatnonzero(
            np.array([bool(noise and noise.is_context) for noise in classes], np.bool_)[signature_ids]
        )
        edges = np.sort(
            np.concatenate([[0, len(block)], *_complement_spans(starts[dropped], ends[dropped], len(block))])
        )
        before, after = np.searchsorted(edges, [starts[context] - CONTEXT_BYTES, ends[context] + CONTEXT_BYTES])
        dropped[context[before < after]] = False

        removed_counts: Counter[MessageTemplate] = Counter()
        for noise, count in zip(
            classes, np.bincount(signature_ids[dropped], minlength=len(classes)).tolist(), strict=True
        ):
            if noise and count:
                removed_counts[noise.template] += count
        kept_spans = zip(*_complement_spans(starts[dropped], ends[dropped], len(block)), strict=True)
        return b"".join(block[start:end] for start, end in kept_spans), removed_counts


def _complement_spans(starts: Ints, ends: Ints, size: int) -> tuple[Ints, Ints]:
    """Return the starts and ends of the non-empty gaps between the given spans, within `size` bytes."""
    gap_starts, gap_ends = np.append(0, ends), np.append(starts, size)
    return gap_starts[gap_starts < gap_ends], gap_ends[gap_starts < gap_ends]


def _find_regular_records(data: Rows) -> tuple[Ints, Ints, Ints, Ints]:
    """Return the offsets of each regular record's start, arrow, first line end and end."""
    line_ends = np.flatnonzero(data == ord("\n"))
    line_starts = np.append(0, line_ends + 1)
    arrows = np.flatnonzero(data == ord(">"))
    arrows = arrows[(data[arrows - 1] == ord("-")) & ((data[arrows - 3] == ord("]")) | (data[arrows - 8] == ord("]")))]
    lines = np.searchsorted(line_ends, arrows)
    first_bytes = data[line_starts]
    unindented_counts = np.cumsum(first_bytes > ord("\r"))  # excludes empty and tab-indented lines
    near_start = arrows - line_starts[lines] < MAX_HEADER_BYTES
    first_in_line = np.diff(lines, prepend=-1) > 0
    regular = np.flatnonzero(
        (near_start & first_in_line)[:-1] & near_start[1:] & (np.diff(unindented_counts[lines]) == 1)
    )
    return line_starts[lines[regular]], arrows[regular], line_ends[lines[regular]], line_starts[lines[regular + 1]]


def _compute_signatures(data: Rows, arrows: Ints, line_ends: Ints) -> Guids:
    """Return a hash of each line's log level and of the start of its message."""
    text = sliding_window_view(data, SIGNATURE_BYTES)[arrows].tobytes().translate(_DIGITS_TO_ZERO)
    words = np.frombuffer(text, np.uint64).reshape(-1, SIGNATURE_BYTES // 8)
    words = words & _PREFIX_MASKS[np.minimum(line_ends - arrows, SIGNATURE_BYTES)]
    levels = np.where(data[arrows - 3] == ord("]"), 0, data[arrows - 4].astype(np.uint64) << 8 | data[arrows - 3])
    signatures: Guids = (words ^ words >> 29) @ _HASH_MULTIPLIERS + levels
    return signatures
