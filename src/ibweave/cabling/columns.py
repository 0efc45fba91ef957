"""Recognizes the header row of a cabling plan."""

import re
from collections.abc import Sequence
from typing import NamedTuple

_SIDE_WORDS = {
    **dict.fromkeys(("source", "src", "from", "local", "origin", "a", "1"), 0),
    **dict.fromkeys(("destination", "dest", "dst", "to", "remote", "peer", "target", "b", "z", "2"), 1),
}
# The first role that a heading mentions applies: `Switch Port` is a port, and `Port Speed` is a rate.
_ROLE_WORDS = {
    "rate": {"rate", "speed", "bandwidth"},
    "guid": {"guid"},
    "port": {"port", "interface"},
    "hca": {"hca", "adapter", "nic"},
    "rail": {"rail"},
    "label": {"label", "tag"},
    "device": {"device", "node", "host", "hostname", "switch", "system", "server", "equipment"},
    "cable": {"cable"},
}
_NEUTRAL_WORDS = {"name", "id", "number", "no", "nr", "end", "side", "link", "ib", "planned", "expected"}
_UNIT_WORDS = {"gb", "gbit", "gbps", "g", "s"}
_KNOWN_WORDS = _NEUTRAL_WORDS.union(_UNIT_WORDS, _SIDE_WORDS, *_ROLE_WORDS.values())
_ANY_KNOWN_WORD = re.compile("|".join(sorted(_KNOWN_WORDS, key=len, reverse=True)))


class EndColumns(NamedTuple):
    device: int
    port: int | None
    hca: int | None
    rail: int | None


class Columns(NamedTuple):
    ends: tuple[EndColumns, EndColumns]
    label: int | None
    rate: int | None


class _Heading(NamedTuple):
    column: int
    role: str
    side: int | None


def find_columns(cells: Sequence[str]) -> Columns | None:
    """Return the column indexes if `cells` is a header row, with two devices and at least one port."""
    headings = [heading for column, cell in enumerate(cells) if (heading := _parse_heading(column, cell))]

    def select(*roles: str) -> list[_Heading]:
        return [heading for role in roles for heading in headings if heading.role == role]

    devices = _find_device_columns(select("device", "name")) or _find_device_columns(select("device", "name", "guid"))
    if not devices or not select("port"):
        return None
    ports, hcas, rails = (_assign_to_ends(select(role), devices) for role in ("port", "hca", "rail"))
    source, destination = map(EndColumns, devices, ports, hcas, rails, strict=True)
    label, rate = (found[0].column if found else None for found in (select("label", "cable", "id"), select("rate")))
    return Columns((source, destination), label, rate)


def _parse_heading(column: int, cell: str) -> _Heading | None:
    """Return None for a heading with an unknown word, such as `Source Rack` or `Cable Length`."""
    words = set()
    for token in re.findall(r"[^\W_]+", cell.lower()):
        parts = _ANY_KNOWN_WORD.findall(token)  # `srcport` is two words
        if "".join(parts) != token:
            return None
        words.update(parts)
    sides = {_SIDE_WORDS[word] for word in words & _SIDE_WORDS.keys()}
    role = next((role for role, role_words in _ROLE_WORDS.items() if words & role_words), None)
    if role is None and not words & _UNIT_WORDS:
        role = "device" if sides else "name" if words == {"name"} else "id" if "id" in words else None
    return _Heading(column, role, max(sides, default=None)) if role else None


def _find_device_columns(headings: list[_Heading]) -> tuple[int, int] | None:
    """Headings that name no side, such as `Switch` and `Host`, are taken in order."""
    unassigned = (heading.column for heading in headings if heading.side is None)
    by_side = {heading.side: heading.column for heading in reversed(headings)}
    source, destination = (by_side[side] if side in by_side else next(unassigned, None) for side in (0, 1))
    return None if source is None or destination is None else (source, destination)


def _assign_to_ends(headings: list[_Heading], devices: tuple[int, int]) -> list[int | None]:
    by_side = {heading.side: heading.column for heading in reversed(headings)}
    unassigned = [heading for heading in headings if heading.side is None]
    if len(headings) == len(unassigned) == 1 and headings[0].role != "port":
        return [headings[0].column] * 2  # it describes whichever end is a host
    left, right = sorted((0, 1), key=devices.__getitem__)
    free_sides = [side for side in (left, right) if side not in by_side]
    if len(unassigned) == len(free_sides):
        by_side |= {side: heading.column for side, heading in zip(free_sides, unassigned, strict=True)}
    for heading in unassigned:
        if heading.column not in by_side.values():
            by_side.setdefault(right if heading.column > devices[right] else left, heading.column)
    return [by_side.get(0), by_side.get(1)]
