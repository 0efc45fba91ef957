"""The interface through which the SM calls the SA. All calls come from the event loop."""

from typing import NamedTuple, Protocol

from ibweave.subnet.snapshot import Snapshot
from ibweave.util.arrays import Ints


class MlidMembers(NamedTuple):
    """The end ports on one MLID. Both arrays are empty once the MLID is released."""

    receivers: Ints
    senders: Ints  # send-only members


class SaPendingChanges(NamedTuple):
    """The client requests that the SM must still apply with SMPs."""

    groups: dict[int, MlidMembers]  # by MLID
    aliases: dict[tuple[int, int], bytes]  # GUIDInfo, by end port and block
    rejoin_ports: tuple[int, ...] = ()  # end ports whose groups were deleted, and which need ClientReregister


class SubnetAdministrator(Protocol):
    def publish_snapshot(self, snapshot: Snapshot | None) -> None:
        """Serve requests from `snapshot`. None: the SM is no longer master, so stop responding and drop all state."""

    def reserve_mlids(self, mlids: frozenset[int]) -> None:
        """Exclude `mlids` from allocation: the MFTs still forward them for a previous master's groups."""

    def handle_port_reset(self, ports: Ints) -> None:
        """Drop the alias GUIDs of the end ports `ports`, now in Init. Call it before they can register new ones."""

    def report_trap(self, notice: bytes, sender: int | None) -> None:
        """Forward a trap that the SM has repressed to subscribers. `sender` is its end port, if known."""

    def take_pending_changes(self) -> SaPendingChanges:
        """Return and clear the changes since the last call. The SA's `wake` callback signals that there are some."""
