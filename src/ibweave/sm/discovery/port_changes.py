"""Reads what a host changes at will: its CapabilityMask and NodeDescription.

The reads run concurrently with the master loop, so a slow SMA that keeps sending trap 144 delays no repair.
"""

import asyncio

import numpy as np

from ibweave.sm.attributes.port_info import get_port_info
from ibweave.sm.context import SmContext
from ibweave.sm.discovery.link_probe import is_node_info_from_port
from ibweave.sm.discovery.remote_sms import RemoteSmTable
from ibweave.sm.state.fabric_state import PendingWork
from ibweave.util.arrays import Ints, Rows
from ibweave.wire.smp import PortInfo, SmpAttribute

PORT_CHANGE_WORK = PendingWork.READ_PORT_INFO | PendingWork.READ_NODE_DESCRIPTION


class PortChangeReader:
    def __init__(self, context: SmContext, remote_sms: RemoteSmTable) -> None:
        self._context = context
        self._remote_sms = remote_sms
        self._requested_ports: set[int] = set()
        self._in_flight_ports: set[int] = set()  # a new request for one of these waits for the read in progress
        self._wakeup_event = asyncio.Event()

    def request_read(self, end_port: int) -> None:
        context = self._context
        if context.fabric.port_number[end_port]:
            self._requested_ports.add(end_port)
            self._wakeup_event.set()
        else:  # a switch's change may concern its links, so discovery reads it
            context.fabric_state.defer_work(end_port, PORT_CHANGE_WORK | PendingWork.READ_SWITCH_INFO)
            self._remote_sms.invalidate_entry(end_port)
            context.wakeup_event.set()

    async def run(self) -> None:
        """Start each batch without waiting for the previous one, which may include a slow SMA."""
        async with asyncio.TaskGroup() as tasks:
            while True:
                await self._wakeup_event.wait()
                self._wakeup_event.clear()
                if ports := self._requested_ports - self._in_flight_ports:
                    self._requested_ports -= ports
                    self._in_flight_ports |= ports
                    tasks.create_task(self._read_ports(np.array(sorted(ports))))

    async def _read_ports(self, ports: Ints) -> None:
        context, fabric = self._context, self._context.fabric
        port_info = await get_port_info(context, ports)
        answered = ports[port_info.ok]
        descriptions = await context.smp_client.get(answered, SmpAttribute.NODE_DESCRIPTION)
        # A recabled route may end at another device, so NodeInfo is read last.
        node_info = await context.smp_client.get(answered, SmpAttribute.NODE_INFO)
        is_valid = descriptions.ok & node_info.ok & is_node_info_from_port(fabric, answered, node_info.data)
        is_valid &= fabric.present[answered]
        identified = answered[is_valid]
        context.fabric_state.store_descriptions(fabric.port_node[identified], descriptions.data[is_valid])
        self._apply_port_info(identified, port_info.data[port_info.ok][is_valid])
        for port in np.setdiff1d(ports, identified).tolist():
            context.fabric_state.defer_work(port, PORT_CHANGE_WORK)
        for port in ports.tolist():
            self._remote_sms.invalidate_entry(port)
        context.wakeup_event.set()
        self._in_flight_ports.difference_update(ports.tolist())
        self._wakeup_event.set()

    def _apply_port_info(self, ports: Ints, rows: Rows) -> None:
        """Store only the CapabilityMask: `rows` may predate a Set, so discovery reads any other difference again."""
        fabric_state = self._context.fabric_state
        known_rows = fabric_state.fabric.port_info[ports]
        PortInfo.capability_mask.set_column(known_rows, PortInfo.capability_mask.get_column(rows))
        fabric_state.store_port_info(ports, known_rows)
        for port in ports[fabric_state.has_port_info_changed(ports, rows)].tolist():
            fabric_state.defer_work(port, PendingWork.READ_PORT_INFO)
