"""The computed LFTs and the state kept for the next incremental repair. This module does not import Numba."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple, overload

import numpy as np

from ibweave.fabric.model import NONE, Fabric
from ibweave.fabric.per_port import PerPort
from ibweave.util.arrays import Ints, Rows
from ibweave.wire.smp import NO_ROUTE

if TYPE_CHECKING:
    from ibweave.routing.model.destinations import LidDestinations, LinkLoad
    from ibweave.routing.model.switch_graph import SwitchGraph
    from ibweave.routing.model.turn_model import TurnModel
    from ibweave.routing.model.verification import VerificationResult
    from ibweave.routing.model.vl_assignment import VlAssignment

OLD_SL_RISK = "connections that keep the old SL can deadlock until they repeat their PathRecord query"


class InternalError(NamedTuple):
    """An unexpected exception from which routing recovered. The SM logs it with its traceback."""

    operation: str
    error: Exception


class RoutingError(Exception):
    """An engine cannot route the fabric, or its LFTs failed verification. The message gives the reason."""

    def __init__(self, reason: str, internal_errors: tuple[InternalError, ...] = ()) -> None:
        super().__init__(reason)
        self.internal_errors = internal_errors


@dataclass(frozen=True, eq=False)
class RoutingResult:
    """Entries of absent LIDs and columns of absent switches may be retained, so that their return needs no SMPs."""

    lfts: Rows  # the output port by [LID, switch]
    top_lid: int
    engine: str
    graph: SwitchGraph
    destinations: LidDestinations
    turn_model: TurnModel | None = None  # constrains repairs, LFT write order and multicast
    link_load: LinkLoad | None = None
    verification: VerificationResult | None = None
    rejections: Mapping[str, str] = field(default_factory=dict)  # by name: why each preceding engine was skipped
    rejection_topology: bytes = b""  # the `hash_topology` for which the engines in `rejections` were last tried
    internal_errors: tuple[InternalError, ...] = ()  # inherited by later results until the caller clears them
    notes: tuple[str, ...] = ()
    host_order: Ints = field(default_factory=lambda: np.zeros(0, np.int64))  # end ports, in MPI rank order
    vl_count: int = 1
    sl_to_vl: PerPort[bytes] | None = None
    vl_assignment: VlAssignment | None = None
    multicast_tree: TurnModel | None = None  # on SL 0, when a VL assignment replaces the turn model

    @property
    def warnings(self) -> tuple[str, ...]:
        rejections = self.rejections.items()
        return (
            *(f"{name} cannot route the fabric, so {self.engine} does: {reason}" for name, reason in rejections),
            *self.notes,
        )

    @property
    def has_stale_rejections(self) -> bool:
        """Whether the topology has changed since the engines in `rejections` were tried."""
        return bool(self.rejections) and self.rejection_topology != self.hash_topology()

    def hash_topology(self) -> bytes:
        """Hash the switches, the usable ISLs and the set of switches with CAs. Most host reboots leave it unchanged."""
        ca_switches = np.unique(self.destinations.switch[self.destinations.get_ca_lids()])
        arrays = self.graph.remote_switch, self.graph.remote_port, self.graph.component, ca_switches
        return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).digest()

    @property
    def unreachable_ports(self) -> Ints:
        """End ports that have a LID but no usable link to a switch."""
        return self.destinations.unreachable_ports

    def find_ports_disconnected_from(self, fabric: Fabric, port: int) -> Ints:
        """Return the end ports with a LID that have no path to `port` over usable links."""
        end_ports = fabric.get_end_ports()
        end_ports = end_ports[(fabric.lid[end_ports] > 0) & (end_ports != port)]
        dest_switches = self.destinations.switch[fabric.lid[np.append(end_ports, port)]]
        components = np.where(dest_switches == NONE, NONE, self.graph.component[dest_switches])
        disconnected: Ints = end_ports[(components[:-1] != components[-1]) | (components[:-1] == NONE)]
        return disconnected

    @overload
    def get_path_sl(self, fabric: Fabric, source_port: int, dest_port: int) -> int: ...
    @overload
    def get_path_sl(self, fabric: Fabric, source_port: Ints | int, dest_port: Ints | int) -> Ints | int: ...
    def get_path_sl(self, fabric: Fabric, source_port: Ints | int, dest_port: Ints | int) -> Ints | int:
        """Return the deadlock-free SL of a path. It is symmetric, and applies to management traffic too."""
        if self.vl_assignment is None:
            return (source_port + dest_port) * 0
        dest_switches = self.destinations.switch
        source, dest = (dest_switches.take(fabric.lid[port], mode="clip") for port in (source_port, dest_port))
        sls = self.vl_assignment.sl[source, dest].astype(np.int64)
        return sls if sls.ndim else int(sls)

    def get_sl_change_warnings(self, previous: RoutingResult | None) -> tuple[str, ...]:
        if not (previous and self.multicast_tree and (pair_count := self.count_sl_changes(previous))):
            return ()
        return (f"{self.engine} changed the SL between {pair_count:,} pairs of switches: {OLD_SL_RISK}",)

    def get_takeover_warnings(self) -> tuple[str, ...]:
        """Warn of SLs that may have changed, as switches do not store path SLs.

        Torus SLs follow from the coordinates, but layer assignments depend on previous repairs.
        """
        if not (self.vl_assignment and self.vl_assignment.coordinates is None and self.vl_assignment.sl.any()):
            return ()
        return (
            f"{self.engine} reassigned all SLs: if the previous routes were repaired or came from another SM, "
            f"{OLD_SL_RISK}",
        )

    def count_sl_changes(self, previous: RoutingResult) -> int:
        """Count the switch pairs, present in both results, whose SL differs from that in `previous`."""
        common_switches = np.flatnonzero(
            (previous.graph.component != NONE) & (self.graph.component[: len(previous.graph.component)] != NONE)
        )
        old_sl, new_sl = (
            vl_assignment.sl[np.ix_(common_switches, common_switches)] if vl_assignment else 0
            for vl_assignment in (previous.vl_assignment, self.vl_assignment)
        )
        return int(np.count_nonzero(old_sl != new_sl)) // 2


def create_empty_lfts(lid_count: int, switch_count: int) -> Rows:
    return np.full((lid_count, switch_count), NO_ROUTE, np.uint8)
