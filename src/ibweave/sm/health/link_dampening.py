"""Link dampening: selects the links that may carry routes, and logs link state changes.

A link that comes up again must stay up for a hold-down time before routes use it; the time doubles with each
further drop. A link that is in hold-down or drained is used only for nodes that no other link reaches.
"""

from itertools import repeat

import numpy as np

from ibweave.events import Alarm, EventLog
from ibweave.events.types import LinkChanged
from ibweave.fabric.graph import label_components
from ibweave.fabric.model import NONE, pad_to_length
from ibweave.sm import error_codes
from ibweave.sm.health.link_alarms import report_down_links
from ibweave.sm.health.link_history import LinkDrops, LinkHistory
from ibweave.sm.quarantine import Quarantine
from ibweave.sm.state.fabric_state import FabricState
from ibweave.util.arrays import Ints, Mask
from ibweave.util.clock import get_loop_time

HOLD_DOWN_S = 1.0
FLAP_WINDOW_S = 120.0
FLAP_THRESHOLD = 5  # drops; a booting host may drop its link three times
MAX_RECORDED_DROPS = 7


class LinkDampener:
    def __init__(
        self, fabric_state: FabricState, quarantine: Quarantine, event_log: EventLog, history: LinkHistory
    ) -> None:
        self._fabric_state = fabric_state
        self._quarantine = quarantine
        self._event_log = event_log
        self._previous_peers: Ints | None = None  # `Fabric.peer` at the last `start_hold_downs`
        self._logged_peers: Ints | None = None  # `Fabric.peer` at the last `report_link_changes`
        self._history = history

    @property
    def has_fault_history(self) -> bool:
        """Whether the alarms can change with time alone."""
        return bool(self._history.drops or self._history.down_since)

    def start_hold_downs(self) -> None:
        """Start the hold-down of each link that came up since the last call."""
        fabric_state = self._fabric_state
        peer = self._fabric_state.fabric.peer
        is_linked = peer != NONE
        for port, remote in fabric_state.pop_dropped_links():
            earlier_times = self._history.drops[port].times if port in self._history.drops else []
            self._history.drops[port] = LinkDrops(remote, [*earlier_times, get_loop_time()][-MAX_RECORDED_DROPS:])
        if self._previous_peers is None:
            fabric_state.set_hold_down(np.flatnonzero(is_linked), expires_at=0)
        else:
            has_come_up = is_linked & (
                np.isinf(fabric_state.stable_at) | (peer != pad_to_length(self._previous_peers, len(peer), NONE))
            )
            for port in np.flatnonzero(has_come_up & (np.arange(len(peer)) < peer)).tolist():
                hold_down_s = HOLD_DOWN_S * 2 ** max(self._count_recent_drops(port) - 1, 0)
                fabric_state.set_hold_down(port, expires_at=get_loop_time() + hold_down_s)
        self._previous_peers = peer.copy()

    def get_next_stable_time(self) -> float:
        """Return the time at which the next ISL hold-down expires."""
        times = self._fabric_state.stable_at[self._fabric_state.get_isl_ports()]
        return float(times[times > get_loop_time()].min(initial=np.inf))

    def get_usable_ports(self, drained: Ints) -> Mask:
        """Return, by port, whether its link may carry routes."""
        fabric_state = self._fabric_state
        fabric = self._fabric_state.fabric
        usable = np.ones(fabric.port_count, np.bool_)
        isl_ports = fabric_state.get_isl_ports()
        is_drained = np.isin(isl_ports, drained) | np.isin(fabric.peer[isl_ports], drained)
        is_held_down = fabric_state.stable_at[isl_ports] > get_loop_time()
        if not (is_drained | is_held_down).any():
            return usable
        usable[isl_ports[is_drained | is_held_down]] = False
        flapping = np.isin(np.minimum(isl_ports, fabric.peer[isl_ports]), self._find_flapping_ports())
        local = fabric.port_node[isl_ports]
        remote = fabric.port_node[fabric.peer[isl_ports]]
        components = label_components(np.arange(fabric.node_count), local[usable[isl_ports]], remote[usable[isl_ports]])

        # A switch that has just come up is a separate component. All its links skip the hold-down.
        bridges = is_held_down & ~flapping & ~is_drained & (components[local] != components[remote])
        usable[isl_ports[bridges]] = True
        components = label_components(components, local[usable[isl_ports]], remote[usable[isl_ports]])
        for index in (*np.flatnonzero(flapping & ~is_drained), *np.flatnonzero(is_drained)):
            if components[local[index]] != components[remote[index]]:
                components[components == components[local[index]]] = components[remote[index]]
                usable[[isl_ports[index], fabric.peer[isl_ports[index]]]] = True
        return usable

    def report_link_changes(self, drained: Ints) -> None:
        fabric = self._fabric_state.fabric
        event_log = self._event_log
        self._fabric_state.learn_links()
        flapping = self._history.flapping_ports = self._find_flapping_ports()
        if self._logged_peers is not None:
            self._publish_link_changes(
                pad_to_length(self._logged_peers, fabric.port_count, NONE),
                {*flapping, *self._quarantine.entries},
            )
        self._logged_peers = fabric.peer.copy()
        event_log.set_active_alarms(
            error_codes.LINK_FLAPPING,
            {
                port: Alarm(
                    f"{self._format_link(port)} dropped at least {FLAP_THRESHOLD} times in {FLAP_WINDOW_S:.0f} s",
                    (port, self._history.drops[port].remote_port),
                )
                for port in flapping
            },
        )
        report_down_links(self._fabric_state, self._quarantine, self._event_log, self._history, drained)

    def _publish_link_changes(self, previous_peers: Ints, alarmed_ports: set[int]) -> None:
        fabric = self._fabric_state.fabric
        event_log = self._event_log
        changed = np.flatnonzero(previous_peers != fabric.peer)
        for is_up, peers in ((False, previous_peers), (True, fabric.peer)):
            ports = changed[changed < peers[changed]]
            links = np.stack([ports, peers[ports]])
            is_covered = np.isin(links, list(alarmed_ports)).any(axis=0) | ~fabric.present[links].any(axis=0)
            if not is_up:  # an ISL that is down is logged as an alarm
                is_covered |= fabric.is_switch_port(links).all(axis=0)
            port_ids, remote_ids = map(event_log.get_port_ids, links.tolist())
            event_log.publish(*map(LinkChanged, port_ids, remote_ids, repeat(is_up), is_covered.tolist()))

    def _format_link(self, port: int) -> str:
        fabric = self._fabric_state.fabric
        return f"{fabric.format_port(port)} <-> {fabric.format_port(self._history.drops[port].remote_port)}"

    def _count_recent_drops(self, port: int) -> int:
        drops = self._history.drops.get(port)
        return sum(time > get_loop_time() - FLAP_WINDOW_S for time in drops.times) if drops else 0

    def _find_flapping_ports(self) -> list[int]:
        self._history.drops = {
            port: drops for port, drops in self._history.drops.items() if self._count_recent_drops(port)
        }
        return [port for port in self._history.drops if self._count_recent_drops(port) >= FLAP_THRESHOLD]
