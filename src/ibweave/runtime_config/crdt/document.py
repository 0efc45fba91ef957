"""A multi-value register per key, on Yjs text CRDTs.

Each line is `KEY VALUE`, or `KEY<tab>SERIAL` for a deletion. A write deletes the lines of its key and appends a new
one, so concurrent writes leave one line each, where a Yjs map would silently keep one value. Yjs merges adjacent
deleted ranges, so the size follows the live lines, not the history, and a replica of any age can still merge.

The lines are spread over several texts, the *pages*. Yjs seeks from the start of a text and copies a run of lines to
split it, so scattered deletions from a single text would take quadratic time.
"""

import re
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

lazy import pycrdt

from ibweave.runtime_config.crdt.versions import Version, decode_version, encode_version, includes_version
from ibweave.runtime_config.steps import Steps
from ibweave.runtime_config.store import Changes

PAGE_COUNT = 128
RUN_LENGTH = 8192  # a writer moves to the next page after this many characters
DELETION_COST = 10  # of one span, in the unit of Steps
LINES_PER_COST = 4  # when a page is searched

_LINES = re.compile(r"(?:[!-~]++(?: [ -~]*+|\t\d{1,18}+)\n)*+", re.ASCII)


class Edit(NamedTuple):
    update: bytes  # in the Yjs encoding
    removed_lines: list[str]
    added_lines: list[str]


def parse_line(line: str) -> tuple[str, str | None, int]:
    """Return the key, the value, and the serial number of a deletion or else 0."""
    key, separator, value = line.partition(" ")
    if separator:
        return key, value, 0
    key, _, serial = line.partition("\t")
    return key, None, int(serial)


class Document:
    def __init__(self, writer_id: int = 0, updates: Iterable[bytes] = ()) -> None:
        """No two documents that call `write_changes` may ever have the same `writer_id`."""
        self.writer_id = writer_id
        self._doc: pycrdt.Doc[pycrdt.Text] = pycrdt.Doc(client_id=writer_id)
        self._pages = [self._doc.get(f"{index:x}", type=pycrdt.Text) for index in range(PAGE_COUNT)]
        self.apply_updates(updates)

    def get_version(self) -> Version:
        return decode_version(self._doc.get_state())

    def get_lines(self) -> list[str]:
        return _split_lines("".join(self._read_pages()))

    def export_update(self, remote_version: Version) -> bytes:
        """The result lists every deleted range, whatever `remote_version` is."""
        return self._doc.get_update(encode_version(remote_version))

    def apply_updates(self, updates: Iterable[bytes]) -> None:
        with self._doc.transaction():
            for update in updates:
                self._doc.apply_update(update)

    def merge_update(self, update: bytes, end_clocks: Version) -> Steps[Edit]:
        """Apply a peer's update, and return the part that was new. After a ValueError, discard this document."""
        page_edits: list[tuple[str, list[dict[str, Any]]]] = []

        def record_operations(old_text: str, event: Any) -> None:
            page_edits.append((old_text, event.delta))

        with self._record_updates() as updates, ExitStack() as subscriptions:
            for page, old_text in zip(self._pages, self._read_pages(), strict=True):
                subscriptions.callback(page.unobserve, page.observe(partial(record_operations, old_text)))
            self._doc.apply_update(update)
        if not includes_version(self.get_version(), end_clocks):
            raise ValueError("the delta depends on changes that this store lacks")
        edit = Edit(pycrdt.merge_updates(*updates), [], [])
        for old_text, operations in page_edits:
            yield from _collect_lines(old_text, operations, edit)
        return edit

    def write_changes(self, changes: Changes, obsolete_keys: set[str], deletion_serial: int) -> Steps[Edit]:
        """Delete the lines of `obsolete_keys`, and append a line for each of `changes`.

        A transaction stays open between the steps, so nothing else may use this document until the last one.
        """
        texts = (f"{key}\t{deletion_serial}" if value is None else f"{key} {value}" for key, value in changes.items())
        added_lines = _split_lines("".join(f"{text}\n" for text in texts))
        removed_lines: list[str] = []
        runs = _group_lines(added_lines, self.get_version().get(self.writer_id, 0))
        yield len(changes)
        with self._record_updates() as updates, self._doc.transaction():
            if obsolete_keys:
                for page in self._pages:
                    removed_lines += yield from _delete_lines(page, obsolete_keys)
            for run_index, lines in runs.items():
                page = self._pages[(self.writer_id + run_index) % PAGE_COUNT]
                page.insert(len(page), "\n".join(lines) + "\n")
                yield 1
        return Edit(updates[0], removed_lines, added_lines)

    def _read_pages(self) -> list[str]:
        with self._doc.transaction():
            return [str(page) for page in self._pages]

    @contextmanager
    def _record_updates(self) -> Iterator[list[bytes]]:
        updates: list[bytes] = []
        subscription = self._doc.observe(lambda event: updates.append(event.update))
        try:
            yield updates
        finally:
            self._doc.unobserve(subscription)


def _group_lines(lines: list[str], clock: int) -> dict[int, list[str]]:
    """Return `lines` by run index, for a writer that has inserted `clock` characters so far."""
    runs: dict[int, list[str]] = {}
    for line in lines:
        runs.setdefault(clock // RUN_LENGTH, []).append(line)
        clock += len(line) + 1
    return runs


def _delete_lines(page: pycrdt.Text, keys: set[str]) -> Steps[list[str]]:
    text = str(page)
    if len(keys) <= 8 and not any(key in text for key in keys):  # the usual case, without splitting lines
        return []
    deleted_lines, spans, offset = [], [], 0
    for is_obsolete, group in groupby(text.splitlines(), lambda line: parse_line(line)[0] in keys):
        lines = list(group)
        length = sum(map(len, lines)) + len(lines)
        if is_obsolete:
            deleted_lines += lines
            spans.append(slice(offset, offset + length))
        offset += length
    yield text.count("\n") // LINES_PER_COST
    for span in reversed(spans):  # so that each seek passes only runs that are not yet split
        del page[span]
        yield DELETION_COST
    return deleted_lines


def _collect_lines(old_text: str, operations: list[dict[str, Any]], edit: Edit) -> Steps[None]:
    """Add to `edit` the lines that the `operations` of a Yjs text event deleted from `old_text` or inserted."""
    offset = 0
    for operation in operations:
        offset += operation.get("retain", 0)
        end = offset + operation.get("delete", 0)
        if offset and old_text[offset - 1] != "\n":
            raise ValueError(f"the delta splits a line at offset {offset}")
        edit.removed_lines.extend(_split_lines(old_text[offset:end]))
        edit.added_lines.extend(_split_lines(operation.get("insert", "")))
        offset = end
        yield 1


def _split_lines(text: object) -> list[str]:
    if not isinstance(text, str) or not _LINES.fullmatch(text):
        raise ValueError("entries must be whole lines of printable ASCII")
    return text.splitlines()
