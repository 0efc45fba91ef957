"""The full discovery that precedes an election or a takeover."""

import asyncio

import numpy as np

from ibweave.events import Alarm
from ibweave.sm import error_codes
from ibweave.sm.attributes.port_info import is_local_link_down, read_ports
from ibweave.sm.context import SmContext
from ibweave.sm.discovery.discovery import discover_fabric
from ibweave.sm.discovery.remote_sms import RemoteSmTable
from ibweave.sm.state.staleness import Staleness

LINK_POLL_INTERVAL_S = 0.25


async def rediscover_fabric(context: SmContext, remote_sms: RemoteSmTable, staleness: Staleness) -> None:
    """Discover the whole fabric again. Return only once the local link is up."""
    while True:
        context.fabric_state.reset_topology()
        context.quarantine.entries.clear()
        remote_sms.clear_entries()
        await discover_fabric(context)
        if not is_local_link_down(context.fabric_state):
            return
        await wait_for_local_link(context, staleness)


async def wait_for_local_link(context: SmContext, staleness: Staleness) -> None:
    local_ports = np.array([context.fabric_state.local_port])
    alarm = Alarm(f"{context.fabric.format_port(local_ports[0])} has no link")
    while is_local_link_down(context.fabric_state):
        staleness.master_synchronized_at = -np.inf
        context.event_log.set_active_alarms(error_codes.LOCAL_PORT_DOWN, {None: alarm})
        await asyncio.sleep(LINK_POLL_INTERVAL_S)
        await read_ports(context, local_ports)
    context.event_log.set_active_alarms(error_codes.LOCAL_PORT_DOWN, {})
