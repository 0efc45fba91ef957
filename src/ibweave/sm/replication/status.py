"""How many SMs hold the current state."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ReplicationStatus:
    copy_count: int  # SMs that have the state on disk, this one included
    lagging_guids: tuple[int, ...] = ()  # port GUIDs of the known peers that lack it
