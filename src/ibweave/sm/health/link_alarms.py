"""Turns the known links that are down into alarms: one for each down ISL, and one for each unreachable switch."""

from collections import defaultdict
from collections.abc import Hashable

import numpy as np

from ibweave.events import Alarm, EventLog
from ibweave.sm import error_codes
from ibweave.sm.health.link_history import LinkHistory
from ibweave.sm.quarantine import Quarantine
from ibweave.sm.state.fabric_state import FabricState
from ibweave.sm.state.known_links import describe_unreachable_hosts, get_down_links
from ibweave.util.arrays import Ints
from ibweave.util.formatting import format_count


def report_down_links(
    fabric_state: FabricState, quarantine: Quarantine, event_log: EventLog, history: LinkHistory, drained: Ints
) -> None:
    """Drained, flapping and quarantined links raise no alarm here, and neither do links to hosts, which reboot."""
    fabric = fabric_state.fabric
    local, remote = get_down_links(fabric, fabric_state.known_peer)
    is_isl = fabric.is_switch_port(local) & fabric.is_switch_port(remote)
    links = dict(zip(local[is_isl].tolist(), remote[is_isl].tolist(), strict=True))
    history.down_since = {port: history.down_since.get(port, event_log.get_time()) for port in links}

    quarantined_ports = quarantine.entries.keys()
    excluded_ports = {*drained.tolist(), *history.flapping_ports, *quarantined_ports}
    warnings: dict[Hashable, Alarm] = {}
    links_by_absent_switch: dict[int, list[tuple[int, int]]] = defaultdict(list)
    for link in links.items():
        for port in link:
            if not fabric.present[port]:
                links_by_absent_switch[int(fabric.end_port_of[port])].append(link)
        if fabric.present[list(link)].all() and excluded_ports.isdisjoint(link):
            text = f"{fabric.format_port(link[0])} <-> {fabric.format_port(link[1])} is down"
            warnings[link] = Alarm(text, link, history.down_since[link[0]])

    errors: dict[Hashable, Alarm] = {}
    for switch, switch_links in links_by_absent_switch.items():
        if np.isin(switch, drained) or not all(map(quarantined_ports.isdisjoint, switch_links)):
            continue
        name = fabric.format_port(switch)
        since = max(history.down_since[port] for port, _ in switch_links)
        unexplained_links = filter(excluded_ports.isdisjoint, switch_links)
        present_ports = [port for link in unexplained_links for port in link if fabric.present[port]]
        if hosts := describe_unreachable_hosts(fabric, fabric_state.known_peer, switch):
            text = f"Switch {name} is unreachable, and with it {hosts}"
            errors[switch] = Alarm(text, (switch, *present_ports), since)
        elif present_ports:
            link_count = format_count(len(present_ports), "link")
            text = f"Switch {name} is unreachable; {link_count} down, including {fabric.format_port(present_ports[0])}"
            warnings[switch] = Alarm(text, (switch, *present_ports), since)
    event_log.set_active_alarms(error_codes.ISL_DOWN, warnings)
    event_log.set_active_alarms(error_codes.HOSTS_UNREACHABLE, errors)
