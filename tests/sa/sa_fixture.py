"""An SA without an SM or a simulator: the test builds the snapshots and sends every host's requests."""

import asyncio
import logging
from collections import deque
from dataclasses import replace
from itertools import count

import numpy as np

from ibweave.config.configuration import Configuration
from ibweave.config.partitions import StaticGroup, parse_partitions
from ibweave.events import EventLog
from ibweave.events.error_code import INTERNAL_ERROR
from ibweave.fabric.builder import Builder
from ibweave.fabric.per_port import PerPort
from ibweave.fabric.source import load_fabric
from ibweave.ipoib.sa_client import SaQuery, SaResponse, build_join_query
from ibweave.routing.api import plan_routes
from ibweave.sa.server import SaServer
from ibweave.subnet.snapshot import Snapshot
from ibweave.wire.mad import Method
from ibweave.wire.sa import SA_HEADER_SIZE, JoinState, MCMemberRecord
from ibweave.wire.smp import LINK_LOCAL_PREFIX, Notice, SMInfo
from ibweave.wire.umad import HEADER_SIZE, Header

BROADCAST = StaticGroup.create_broadcast(0x7FFF).mgid
GROUP = 0xFF12_ABCD << 96  # base MGID; tests add an offset
GROUP_TEMPLATE = MCMemberRecord(MCMemberRecord.pack(q_key=0xB1B, mtu_selector=2, mtu=4, rate_selector=2, rate=3))


def build_star(ca_count=6, **links):
    """Build CAs h0, h1, ... on one switch. The SM runs on h0."""
    builder = Builder()
    for name in (f"h{number}" for number in range(ca_count)):
        builder.add_ca(name)
        builder.add_link(name, "leaf", links.get(name, ""))
    return builder.build()


class SaFixture:
    """Also acts as the SA's port and channel. Create it with `create_sa_fixture`."""

    def __init__(self, fabric, partitions="", qos=None, **options):
        self.fabric = load_fabric(fabric) if isinstance(fabric, str) else fabric
        self.ca_ports = self.fabric.get_ca_ports().tolist()
        self.now = 0.0
        self.wake_count = 0
        self.inbox = deque()
        self.sent = []
        self.event_log = EventLog(logging.getLogger("sa_fixture"), lambda: self.now)
        self.server = SaServer(self, self.event_log, self._wake, lambda: self.now)
        self.config = replace(Configuration.from_options(**options), qos=qos)
        self._tids = count(1)
        self.load_partitions(partitions)

    def open(self, *_registrations):
        return self

    def get_agent_id(self, _mad_class):
        return 7

    def watch(self, on_readable):
        self.on_readable = on_readable

    def send(self, packet):
        self.sent.append(packet)

    def receive(self):
        return self.inbox.popleft() if self.inbox else None

    def _wake(self):
        self.wake_count += 1

    def load_partitions(self, text):
        """Apply the partitions.conf `text`, in which `{1}` stands for the port GUID of CA 1."""
        guids = [hex(guid) for guid in self.fabric.port_guid[self.ca_ports]]
        partitions = parse_partitions(text.format(*guids), "partitions.conf", self.config.options)
        self.config = replace(self.config, partitions=partitions)
        self.publish_snapshot()

    def publish_snapshot(self, **changes):
        fabric = self.fabric.copy()
        sm_port = self.ca_ports[0]
        members = self.config.partitions.compute_memberships(fabric, sm_port)
        pkeys = PerPort(fabric.port_count, ())
        for port_pkeys, ports in members.group_by_value(fabric.get_end_ports()):
            pkeys[ports] = tuple(sorted(port_pkeys, reverse=True))
        routes = plan_routes(fabric, self.config, fabric.present) if len(fabric.switches) else None
        sm_info = SMInfo(SMInfo.pack(guid=int(fabric.port_guid[sm_port]), sm_key=0x5EC, state=3))
        empty_tables = PerPort(fabric.port_count, b"")
        mft_masks = np.zeros((32, len(fabric.switches), 16), np.uint16)
        snapshot = Snapshot(
            fabric, sm_port, self.config, routes, {sm_port: sm_info}, pkeys, empty_tables, empty_tables, mft_masks
        )
        self.snapshot = replace(snapshot, **changes)
        self.server.publish_snapshot(self.snapshot)

    def disconnect_port(self, ca_port):
        self.fabric.disconnect_ports(np.array([ca_port]))
        self.fabric.present[ca_port] = False
        self.publish_snapshot()

    def get_gid(self, port):
        return LINK_LOCAL_PREFIX << 64 | int(self.fabric.port_guid[port])

    def get_lid(self, port):
        return int(self.fabric.lid[port])

    def build_packet(self, ca_port, query, **address):
        header = Header(**{"agent": 7, "qpn": 1, "lid": self.get_lid(ca_port)} | address)
        return header.pack() + query.build_mad(next(self._tids))

    def exchange_packets(self, packets):
        """Deliver `packets` as one batch, and return every packet that the SA sends."""
        start = len(self.sent)
        self.inbox.extend(packets)
        while self.inbox:
            self.on_readable()
        replies = self.sent[start:]
        self.sent[start:] = []
        assert not self.get_log_lines(INTERNAL_ERROR)
        return replies

    def send_query(self, ca_port, query, **address):
        (reply,) = self.exchange_packets([self.build_packet(ca_port, query, **address)])
        return SaResponse.from_mad(reply[HEADER_SIZE:])

    def query_record(self, ca_port, query, layout):
        status, records = self.send_query(ca_port, query)
        assert (status, len(records)) == (0, 1), self.get_log_lines()
        return layout(records[0])

    def query_table(self, ca_port, attribute, layout, sa_key=0, **values):
        query = SaQuery.from_fields(Method.GET_TABLE, attribute, layout, **values)._replace(sa_key=sa_key)
        status, records = self.send_query(ca_port, query)
        assert status == 0
        return [layout(record) for record in records]

    def join_group(self, ca_port, mgid, state=JoinState.FULL, pkey=0xFFFF, member=None):
        """Send a join from `ca_port`, by proxy if `member` is given, and return the MAD status."""
        query = build_join_query(mgid, self.get_gid(member or ca_port), pkey, state, GROUP_TEMPLATE)
        return self.send_query(ca_port, query).status

    def get_members(self):
        """Return the member ports of each group, by MGID."""
        return {
            group.record.mgid: sorted(member.port for member in group.members.values())
            for group in self.server.get_groups()
        }

    def take_reports(self):
        sent = self.sent
        self.sent = []
        return [
            (Header.from_packet(packet), Notice(packet[HEADER_SIZE + SA_HEADER_SIZE :][: Notice.size]))
            for packet in sent
        ]

    def get_log_lines(self, code=None):
        return [entry.text for entry in self.event_log.get_history() if code in (None, entry.code)]


def create_sa_fixture(fabric=None, partitions="", **options):
    """Create a fixture for tests without Reports. Tests with Reports create `SaFixture` inside a running loop."""

    async def create_fixture():
        return SaFixture(build_star() if fabric is None else fabric, partitions, **options)

    return asyncio.run(create_fixture())
