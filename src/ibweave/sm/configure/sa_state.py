"""What the SA has asked the master to program. It outlives a master loop, but not the MASTER state."""

from dataclasses import dataclass, field

from ibweave.subnet.sa_interface import MlidMembers


@dataclass
class PendingBlock:
    data: bytes
    due_time: float = 0.0
    retry_delay_s: float = 0.0  # 0 until a Set has timed out


@dataclass(frozen=True)
class SaState:
    groups: dict[int, MlidMembers] = field(default_factory=dict)  # by MLID
    # Unwritten GUIDInfo, by end port and block.
    pending_aliases: dict[tuple[int, int], PendingBlock] = field(default_factory=dict)

    def clear(self) -> None:
        self.groups.clear()
        self.pending_aliases.clear()
