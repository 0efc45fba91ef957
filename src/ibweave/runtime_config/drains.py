"""Drains as store entries: `drain/SWITCH_GUID/PORT_NUMBER`, with an empty value."""

from collections.abc import Iterable, Iterator
from typing import ClassVar

from ibweave.runtime_config.steps import Steps
from ibweave.runtime_config.table import Conflict
from ibweave.util.formatting import format_guid

KIND = "drain"

Drain = tuple[int, int]  # switch GUID and port number; 0 for the whole switch
Drains = frozenset[Drain]


def encode_drains(drains: Iterable[Drain]) -> dict[str, str]:
    return {f"{KIND}/{guid:x}/{port_number}": "" for guid, port_number in sorted(drains)}


def format_drain(drain: Drain) -> str:
    return format_guid(drain[0]) + (f":{drain[1]}" if drain[1] else "")


class DrainTable:
    """A drain wins over a concurrent undrain, since someone may be about to pull the cable."""

    kinds: ClassVar[tuple[str, ...]] = (KIND,)

    def __init__(self) -> None:
        self.drains: Drains = frozenset()
        self._has_conflict: dict[Drain, bool] = {}

    def load_entry(self, key: str, values: frozenset[str | None]) -> None:
        _, guid, port_number = key.split("/")
        drain = int(guid, 16), int(port_number)
        if values - {None}:
            self._has_conflict[drain] = None in values
        else:
            self._has_conflict.pop(drain, None)

    def resolve_entries(self) -> Steps[None]:
        yield from ()  # `load_entry` has resolved each drain

    def publish_entries(self) -> bool:
        previous, self.drains = self.drains, frozenset(self._has_conflict)
        return self.drains != previous

    def get_conflicts(self) -> Iterator[Conflict]:
        for drain, has_conflict in self._has_conflict.items():
            if has_conflict:
                text = f"{format_drain(drain)} was drained at one SM and undrained at another; it stays drained"
                yield Conflict(text, drain=drain)
