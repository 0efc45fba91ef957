"""Parses the routing engines' input files. Except in the LFT dump, each line has a GUID and optional numbers."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ibweave.config.diagnostics import Diagnostics, iter_content_lines, quote_text
from ibweave.config.parsers.torus_conf import TorusConfig
from ibweave.config.value_parsers import MAX_GUID, parse_guid, parse_number, split_list
from ibweave.util.arrays import Bytes, Guids, Ints
from ibweave.util.errors import OperatorError
from ibweave.wire.mad import MAX_UNICAST_LID

MAX_PORT = 254


class DumpedLft(NamedTuple):
    """One switch's LFT entries. A dump has the port GUID of each LID, so its routes survive LID reassignment."""

    lids: Ints
    ports: Bytes
    port_guids: Guids  # 0 where the dump has no GUID


@dataclass(frozen=True)
class RoutingFiles:
    """The parsed routing files. A field is empty if its file is not configured."""

    roots: tuple[int, ...] = ()  # node or port GUIDs; an HCA's GUID selects the switch that it is linked to
    compute_nodes: tuple[int, ...] = ()  # port GUIDs
    io_nodes: tuple[int, ...] = ()  # port GUIDs
    routing_order: tuple[int, ...] = ()  # port GUIDs
    ids: Mapping[int, int] = field(default_factory=dict)  # by switch GUID
    port_order: Mapping[int, tuple[int, ...]] = field(default_factory=dict)  # the ports to try first, by switch GUID
    hop_weights: Mapping[tuple[int, int], int] = field(default_factory=dict)  # by (switch GUID, port); default 1
    ignored_ports: tuple[tuple[int, int], ...] = ()  # (node GUID, port)
    tables: Mapping[int, DumpedLft] = field(default_factory=dict, compare=False)  # by switch GUID
    torus: TorusConfig | None = None


def _parse_rows[Row](
    text: str, path: Path | str, line_format: str, parse_row: Callable[[int, list[str]], Row]
) -> list[Row]:
    """Parse each line with `parse_row`. `line_format` has the word GUID, then one word per required field."""
    diagnostics = Diagnostics(path)
    rows = []
    for line, content in iter_content_lines(text):
        with diagnostics.capture_errors(line):
            words = split_list(content)
            if len(words) < len(line_format.split()):
                raise OperatorError("the line is incomplete", f"Write it as {line_format}")
            rows.append(parse_row(parse_guid(words[0]), words[1:]))
    diagnostics.raise_errors()
    return rows


def parse_guids(text: str, path: Path | str) -> tuple[int, ...]:
    """Words after the GUID, such as a name, are ignored."""

    def parse_row(first_guid: int, arguments: list[str]) -> int:
        if arguments and re.fullmatch(r"0[xX][0-9a-fA-F]{9,}", arguments[0]):
            raise OperatorError("the line has more than one GUID", "Put each on a line of its own")
        return first_guid

    return tuple(dict.fromkeys(_parse_rows(text, path, "GUID", parse_row)))


def parse_ids(text: str, path: Path | str) -> dict[int, int]:
    return dict(
        _parse_rows(
            text, path, "GUID ID", lambda switch_guid, arguments: (switch_guid, parse_number(arguments[0], MAX_GUID))
        )
    )


def parse_port_order(text: str, path: Path | str) -> dict[int, tuple[int, ...]]:
    def parse_row(switch_guid: int, arguments: list[str]) -> tuple[int, tuple[int, ...]]:
        ports = tuple(parse_number(word, MAX_PORT, minimum=1) for word in arguments)
        if len(set(ports)) < len(ports):
            raise OperatorError(f"a port is listed twice for switch {switch_guid:#018x}", "List each port once")
        return switch_guid, ports

    return dict(_parse_rows(text, path, "GUID PORT...", parse_row))


def parse_hop_weights(text: str, path: Path | str) -> dict[tuple[int, int], int]:
    def parse_row(switch_guid: int, arguments: list[str]) -> tuple[tuple[int, int], int]:
        return (switch_guid, parse_number(arguments[0], MAX_PORT)), parse_number(arguments[1], 255, minimum=1)

    return dict(_parse_rows(text, path, "GUID PORT WEIGHT", parse_row))


def parse_ignored_ports(text: str, path: Path | str) -> tuple[tuple[int, int], ...]:
    return tuple(
        _parse_rows(
            text, path, "GUID PORT", lambda node_guid, arguments: (node_guid, parse_number(arguments[0], MAX_PORT))
        )
    )


_TABLE_TITLE = re.compile(r"^[^\S\n]*(Unicast|Multicast)\b(.*)", re.IGNORECASE | re.MULTILINE)
_TABLE_GUID = re.compile(r"\bguid\s+0x([0-9a-f]{1,16})\b", re.IGNORECASE)
_TABLE_ENTRY = re.compile(
    r"^(?:[^\S\n]*0x([0-9a-f]{1,4})[^\S\n]+([0-9]{1,3})\b(?:.*?portguid[^\S\n]0x([0-9a-f]{1,16})\b)?"
    r"|[^#\n]*0x)",  # any other line with a hexadecimal number is a malformed entry or title
    re.IGNORECASE | re.MULTILINE,
)


def parse_lft_dump(text: str, path: Path | str) -> dict[int, DumpedLft]:
    """Parse opensm-lfts.dump, or the output of dump_fts or ibroute. Column headings and totals are skipped."""
    diagnostics = Diagnostics(path)
    lfts = {}
    preamble, *parts = _TABLE_TITLE.split(text)
    line = preamble.count("\n") + 1
    if any(lid for lid, _, _ in _TABLE_ENTRY.findall(preamble)) or not parts:
        diagnostics.add_error(
            None, "does not start with a 'Unicast lids' title", "Give a dump such as opensm-lfts.dump"
        )
    for kind, title, body in zip(parts[::3], parts[1::3], parts[2::3], strict=True):
        if kind.lower() == "unicast":
            if guid_match := _TABLE_GUID.search(title):
                lfts[int(guid_match[1], 16)] = _parse_lft(body, line, diagnostics)
            else:
                diagnostics.add_error(line, "this LFT title has no switch GUID", "Add 'guid 0x...' to its title")
        line += body.count("\n")
    diagnostics.raise_errors()
    return lfts


def _parse_lft(body: str, title_line: int, diagnostics: Diagnostics) -> DumpedLft:
    entries = _TABLE_ENTRY.findall(body)
    lids = np.array([int(lid, 16) if lid else -1 for lid, _, _ in entries], np.int64)
    ports = np.array([int(port or 0) for _, port, _ in entries], np.int64)
    if len(invalid_indexes := np.flatnonzero((lids < 0) | (lids > MAX_UNICAST_LID) | (ports > 255))):
        start = list(_TABLE_ENTRY.finditer(body))[invalid_indexes[0]].start()
        entry, line = body[start:].partition("\n")[0].strip(), title_line + body.count("\n", 0, start)
        diagnostics.add_error(
            line, f"{quote_text(entry)} is not a unicast LID and a port", "Write entries as 0x0001 007"
        )
    guids = np.array([int(port_guid, 16) if port_guid else 0 for _, _, port_guid in entries], np.uint64)
    return DumpedLft(lids, ports.astype(np.uint8), guids)
