"""The state of the replication with one peer."""

import asyncio
import math
from dataclasses import dataclass, field
from enum import StrEnum

from ibweave.sm.replication.protocol import Beacon, Position
from ibweave.sm.replication.transfer import IncomingTransfer
from ibweave.util.clock import get_loop_time

REACHABILITY_TIMEOUT_S = 2.5  # without a beacon; a standby sends four a second
PROGRESS_TIMEOUT_S = 5.0  # without a chunk request or an acknowledgement from a peer that is behind


class Compatibility(StrEnum):
    """The value completes a sentence about the peer."""

    COMPATIBLE = "has the same protocol and keys"
    FOREIGN = "does not replicate"  # OpenSM, or not yet probed
    LEGACY = "runs an older ibweave"
    WRONG_KEY = "has a different sm_key or sa_key"


@dataclass
class Session:
    guid: int
    compatibility: Compatibility = Compatibility.FOREIGN
    beacon: Beacon = field(default_factory=lambda: Beacon(Position(), Position(), has_import_failed=False))
    imported: Position = field(default_factory=Position)  # of the peer's state, on the local disk
    import_error: str = ""
    is_catch_up_pending: bool = True  # no pull has been attempted since either side changed its role
    last_beacon_at: float = -math.inf
    last_progress_at: float = -math.inf
    retry_at: float = -math.inf
    incoming: IncomingTransfer | None = None
    wakeup: asyncio.Event = field(default_factory=asyncio.Event)
    task: asyncio.Task[None] | None = None

    @property
    def is_reachable(self) -> bool:
        return (
            self.compatibility is Compatibility.COMPATIBLE
            and get_loop_time() < self.last_beacon_at + REACHABILITY_TIMEOUT_S
        )

    @property
    def is_synchronized(self) -> bool:
        """Whether the state of the peer's current role has been merged, and the peer is still reachable."""
        return self.is_reachable and self.imported.epoch == self.beacon.offered.epoch and not self.import_error

    @property
    def is_pull_due(self) -> bool:
        return (
            self.is_reachable and not self.imported.includes(self.beacon.offered) and get_loop_time() >= self.retry_at
        )

    def has_acknowledged(self, position: Position) -> bool:
        return self.is_reachable and self.beacon.imported.includes(position)

    def describe_failure(self, position: Position) -> str:
        """Return why the peer will not acknowledge `position`; empty if it has, or is making progress."""
        if self.compatibility is not Compatibility.COMPATIBLE:
            return str(self.compatibility)
        if not self.is_reachable:
            return "is unreachable"
        if self.has_acknowledged(position):
            return ""
        if self.beacon.has_import_failed:
            return "cannot save the state"
        return "has stopped copying the state" if get_loop_time() > self.last_progress_at + PROGRESS_TIMEOUT_S else ""

    def record_beacon(self, beacon: Beacon) -> None:
        previous = self.beacon
        is_new_epoch = beacon.offered.epoch != previous.offered.epoch
        if is_new_epoch:
            self.is_catch_up_pending = True
            self.retry_at = -math.inf
        else:  # beacons may arrive out of order
            offered = max(beacon.offered, previous.offered)
            imported = previous.imported if previous.imported.includes(beacon.imported) else beacon.imported
            beacon = Beacon(offered, imported, beacon.has_import_failed)
        if is_new_epoch or beacon.imported != previous.imported or not self.is_reachable:
            self.last_progress_at = get_loop_time()
        self.compatibility = Compatibility.COMPATIBLE
        self.beacon = beacon
        self.last_beacon_at = get_loop_time()
