"""Gets and Sets by directed route, addressed by port and sent in batches."""

import asyncio
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ibweave.fabric.model import NONE
from ibweave.sm.smp.mkey_store import MKeyStore
from ibweave.sm.smp.sma_pause import MAX_PAUSE_S, SmaPauseMonitor
from ibweave.sm.state.directed_routes import DirectedRoutes
from ibweave.sm.state.fabric_state import FabricState
from ibweave.transport.request_window import RequestWindow
from ibweave.transport.requests import NO_REPLY, Replies, Requests
from ibweave.util.arrays import Guids, Ints, Mask, Rows
from ibweave.util.clock import get_loop_time
from ibweave.wire.mad import PERMISSIVE_LID, MadClass, Method, Status
from ibweave.wire.smp import DATA_SIZE, MAX_HOPS, Smp, SmpAttribute
from ibweave.wire.umad import HEADER_SIZE, Header

LOSS_RETRY_COUNT = 2  # for timed-out requests, while the fabric is losing packets at random
BUSY_RETRY_DELAYS_S = (0.005, 0.05, 0.2, 0.5)  # a device that is still busy after these counts as timed out
FORWARDING_ATTRIBUTES = (SmpAttribute.SWITCH_INFO, SmpAttribute.LINEAR_FORWARDING, SmpAttribute.MULTICAST_FORWARDING)


def build_directed_packet(agent: int, method: Method, attribute: SmpAttribute) -> bytes:
    """Return a directed-route SMP with hop count 0, which the local port answers."""
    return Header(agent=agent, lid=PERMISSIVE_LID).pack() + Smp.pack(
        base_version=1,
        mad_class=MadClass.DIRECTED,
        class_version=1,
        method=method,
        attribute=attribute,
        dr_slid=PERMISSIVE_LID,
        dr_dlid=PERMISSIVE_LID,
    )


class _SmpBatch(NamedTuple):
    """Captures the routes at creation, because packets are built later, in the channel's thread."""

    template: Rows
    routes: DirectedRoutes
    nodes: Ints
    last_hops: Ints  # the egress port number at each node, or 0 if the node is the destination
    modifiers: ArrayLike
    data: Rows | None
    timeout_multiplier: int = 1

    @property
    def is_sminfo(self) -> bool:
        """Busy from an SM is a final reply, whereas Busy from firmware means that it dropped the request."""
        return Smp(self.template[HEADER_SIZE:]).attribute == SmpAttribute.SM_INFO

    @property
    def is_read_only(self) -> bool:
        return Smp(self.template[HEADER_SIZE:]).method == Method.GET and not self.is_sminfo

    def build_packets(self, indexes: Ints) -> Rows:
        rows = np.repeat(self.template[None], len(indexes), axis=0)
        mads = rows[:, HEADER_SIZE:]
        nodes = self.nodes[indexes]
        last_hops = self.last_hops[indexes]
        hops = self.routes.hops[nodes] + (last_hops != 0)
        paths = mads[:, Smp.initial_path.span]
        paths[:] = self.routes.paths[nodes]
        paths[np.arange(len(indexes)), hops] |= last_hops.astype(np.uint8)
        Smp.hop_count.set_column(mads, hops)
        modifiers = np.asarray(self.modifiers)
        Smp.modifier.set_column(mads, modifiers[indexes] if modifiers.ndim else modifiers)
        if self.data is not None:
            mads[:, Smp.payload.span][:, : self.data.shape[1]] = self.data[indexes]
        return rows


class SmpClient:
    def __init__(self, window: RequestWindow, agent: int, fabric_state: FabricState, m_key_store: MKeyStore) -> None:
        self._window = window
        self._fabric_state = fabric_state
        self._m_key_store = m_key_store
        self._pause_monitor = SmaPauseMonitor(fabric_state, partial(self._send_to_ports, Method.GET))
        self._templates = {
            (method, attribute): np.frombuffer(build_directed_packet(agent, method, attribute), np.uint8)
            for method in (Method.GET, Method.SET)
            for attribute in SmpAttribute
        }

    def is_lossy(self) -> bool:
        """Return whether the fabric has recently lost SMPs at random."""
        return self._window.is_lossy()

    async def get(
        self, ports: Ints, attribute: SmpAttribute, modifiers: ArrayLike = 0, data: Rows | None = None
    ) -> Replies:
        return await self._send_across_pause(Method.GET, ports, attribute, modifiers, data, 1)

    async def set(
        self, ports: Ints, attribute: SmpAttribute, modifiers: ArrayLike, data: Rows, timeout_multiplier: int = 1
    ) -> Replies:
        return await self._send_across_pause(Method.SET, ports, attribute, modifiers, data, timeout_multiplier)

    async def query_neighbor(
        self, ports: Ints, attribute: SmpAttribute, data: Rows | None = None
    ) -> tuple[Replies, Guids]:
        """Send a Get, or with `data` a Set, across each port's link. Return the replies and the accepted M_Keys."""
        fabric_state = self._fabric_state
        fabric = self._fabric_state.fabric
        template = self._templates[Method.GET if data is None else Method.SET, attribute]
        batch = _SmpBatch(
            template, fabric_state.directed_routes, fabric.port_node[ports], fabric.port_number[ports], 0, data
        )
        keys = fabric_state.m_key[fabric.end_port_of[ports]]
        reachable = fabric_state.directed_routes.can_cross_link(fabric, ports)
        replies = await self._send_with_retries(batch, ~ports, keys, reachable)
        return replies, keys

    async def get_local_attribute(self, attribute: SmpAttribute) -> tuple[Replies, Guids]:
        """Read `attribute` of the local port, the only request that is possible before any port is known."""
        zeros = np.zeros(1, np.int64)
        routes = DirectedRoutes(NONE, zeros, np.zeros((1, MAX_HOPS + 1), np.uint8), zeros)
        batch = _SmpBatch(self._templates[Method.GET, attribute], routes, zeros, zeros, 0, None)
        keys = np.array(self._m_key_store.candidates[:1] or [0], np.uint64)
        return await self._send_with_retries(batch, zeros, keys, np.ones(1, np.bool_)), keys

    async def _send_across_pause(
        self,
        method: Method,
        ports: Ints,
        attribute: SmpAttribute,
        modifiers: ArrayLike,
        data: Rows | None,
        timeout_multiplier: int,
    ) -> Replies:
        """Resend timed-out requests when their device responds: once, or a forwarding Set for MAX_PAUSE_S."""
        fabric_state, pause_monitor = self._fabric_state, self._pause_monitor
        replies = await self._send_to_ports(method, ports, attribute, modifiers, data, timeout_multiplier)
        indexes = np.flatnonzero(replies.status == NO_REPLY)
        if not len(indexes) or attribute == SmpAttribute.SM_INFO:  # an SM answers SMInfo, not the SMA
            return replies
        indexes = indexes[~fabric_state.is_unreachable_by_smp(ports[indexes])]
        reported_switches = pause_monitor.get_reported_switches()
        deadline = get_loop_time() + MAX_PAUSE_S * (method == Method.SET and attribute in FORWARDING_ATTRIBUTES)
        while len(indexes):
            end_ports = fabric_state.fabric.end_port_of[ports[indexes]]
            indexes = indexes[await pause_monitor.wait_for_devices(end_ports, reported_switches)]
            resent = await self._send_to_ports(
                method,
                ports[indexes],
                attribute,
                np.broadcast_to(modifiers, len(ports))[indexes],
                None if data is None else data[indexes],
                timeout_multiplier,
            )
            replies.status[indexes] = resent.status
            replies.data[indexes] = resent.data
            indexes = indexes[(resent.status == NO_REPLY) & (get_loop_time() < deadline)]
        return replies

    async def _send_to_ports(
        self,
        method: Method,
        ports: Ints,
        attribute: SmpAttribute,
        modifiers: ArrayLike,
        data: Rows | None = None,
        timeout_multiplier: int = 1,
    ) -> Replies:
        fabric_state = self._fabric_state
        fabric = self._fabric_state.fabric
        if not len(ports):
            return Replies.create_unanswered(0, DATA_SIZE)
        gateways, must_cross_link = fabric_state.directed_routes.get_gateways(fabric, ports)
        nodes = fabric.port_node[gateways]
        last_hops = fabric.port_number[gateways] * must_cross_link
        template = self._templates[method, attribute]
        batch = _SmpBatch(template, fabric_state.directed_routes, nodes, last_hops, modifiers, data, timeout_multiplier)
        end_ports = fabric.end_port_of[ports]
        initial_keys = fabric_state.m_key[end_ports]
        keys = initial_keys.copy()
        reachable = fabric_state.directed_routes.can_reach(fabric, ports) & ~fabric_state.is_unreachable_by_smp(ports)
        # A device has the key under which `query_neighbor` found it, so that it keeps the timeout learned then.
        devices = ~fabric_state.directed_routes.get_entry_ports(fabric, end_ports)
        replies = await self._send_with_retries(batch, devices, keys, reachable)
        fabric_state.store_m_keys(end_ports[keys != initial_keys], keys[keys != initial_keys])
        self._pause_monitor.record_replies(end_ports, replies.status != NO_REPLY)
        return replies

    async def _send_with_retries(self, batch: _SmpBatch, devices: Ints, keys: Guids, reachable: Mask) -> Replies:
        """Retry for packet loss, wrong M_Keys and Busy status. `keys` is updated with the accepted M_Keys."""
        replies = Replies.create_unanswered(len(devices), DATA_SIZE)

        async def send_subset(subset: Ints, sent_keys: Guids) -> Ints:
            """Return the indexes in `subset` that timed out."""
            if not len(subset):
                return subset

            def build_rows(indexes: Ints) -> Rows:
                rows = batch.build_packets(subset[indexes])
                Smp.m_key.set_column(rows[:, HEADER_SIZE:], sent_keys[indexes])
                return rows

            subset_replies = await self._window.exchange(
                Requests(devices[subset], build_rows, Smp.payload.span, batch.timeout_multiplier, batch.is_read_only)
            )
            replies.status[subset] = subset_replies.status
            replies.data[subset] = subset_replies.data
            answered = subset_replies.status != NO_REPLY
            keys[subset[answered]] = sent_keys[answered]
            return subset.compress(~answered)

        unanswered = await send_subset(np.flatnonzero(reachable), keys[reachable])
        for _ in range(LOSS_RETRY_COUNT):
            if len(unanswered) and self._window.is_lossy():
                unanswered = await send_subset(unanswered, keys[unanswered])
        for key in self._m_key_store.candidates:  # a wrong M_Key causes a timeout
            untried = unanswered[keys[unanswered] != key]
            await send_subset(untried, np.full(len(untried), key, np.uint64))
            unanswered = unanswered[replies.status[unanswered] == NO_REPLY]
        for delay_s in BUSY_RETRY_DELAYS_S:
            if not len(busy := np.flatnonzero(replies.status == Status.BUSY)) or batch.is_sminfo:
                return replies
            await asyncio.sleep(delay_s)
            await send_subset(busy, keys[busy])
        replies.status[replies.status == Status.BUSY] = NO_REPLY
        return replies
