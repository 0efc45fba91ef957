"""Detects the format of a topology file from its content, and parses it.

Dumps are often pasted from terminals, so every reader ignores a line that does not begin like one of its records.
A line that does, but cannot be parsed, is an error: ignoring it would silently lose a link.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Protocol

from ibweave.fabric.formats import db_csv, ibdm, iblinkinfo, ibnetdiscover, net_dump, subnet_list
from ibweave.fabric.formats.collector import TopologyCollector, make_syntax_error
from ibweave.fabric.model import Fabric
from ibweave.util.errors import FileError, OperatorError

MAX_FILE_CHARACTERS = 512 << 20  # opensm-subnet.lst has about 400 characters for each port
MAX_LINE_LENGTH = 1000  # twice the longest record of any format

_LINE = re.compile(r"^.*$", re.MULTILINE)
_FORMAT_REMEDY = (
    "Use the output of ibnetdiscover or iblinkinfo, opensm-subnet.lst, "
    "ibdiagnet's .net_dump, .lst or .db_csv, or ibdm's .topo"
)


class _Format(Protocol):
    RECORD_START: re.Pattern[str]  # matches lines of this format, and of no other

    def read_lines(self, lines: Iterable[str], topology: TopologyCollector) -> None: ...


_FORMATS: tuple[_Format, ...] = (ibnetdiscover, iblinkinfo, subnet_list, net_dump, db_csv, ibdm)


def parse_topology(
    text: str, path: Path | str, warn: Callable[[str], None] | None = None, keep_lids: bool = False
) -> Fabric:
    """Return the fabric, with the file's LIDs if `keep_lids` is set and it has any, else with sequential ones."""
    file_format = _detect_format(text, path)
    topology = TopologyCollector(path)
    try:
        file_format.read_lines(_generate_records(text, file_format, topology), topology)
    except OperatorError as error:
        raise FileError(path, topology.line, error.cause, error.remedy) from None
    if not topology.builder.nodes:
        raise FileError(path, None, "defines no switch or CA", "Save the complete dump again")
    return topology.build(warn or (lambda _: None), keep_lids)


def _detect_format(text: str, path: Path | str) -> _Format:
    for line in _generate_lines(text):
        for file_format in _FORMATS:
            if file_format.RECORD_START.match(line, endpos=MAX_LINE_LENGTH):
                return file_format
    cause = "is empty" if not text or text.isspace() else "is in an unknown topology format"
    raise FileError(path, None, cause, _FORMAT_REMEDY)


def _generate_records(text: str, file_format: _Format, topology: TopologyCollector) -> Iterator[str]:
    """Yield the lines that may be records, and keep `topology.line` current."""
    for topology.line, line in enumerate(_generate_lines(text), 1):
        if len(line) > MAX_LINE_LENGTH:
            if file_format.RECORD_START.match(line, endpos=MAX_LINE_LENGTH):
                raise make_syntax_error(line)
        elif line:
            yield line


def _generate_lines(text: str) -> Iterator[str]:
    return (match[0].strip().replace("\N{NO-BREAK SPACE}", " ") for match in _LINE.finditer(text))
