"""The interface for a host outside the simulator, and the GID-change event that a real kernel needs."""

import asyncio

import pytest

from ibweave.sim.clock import run_virtual
from ibweave.sim.devices.hardware import PortEvent
from ibweave.util.errors import OperatorError
from ibweave.wire.smp import Capability, NodeInfo, Smp, SmpAttribute
from ibweave.wire.umad import HEADER_SIZE
from tests.sim.sim_fixture import SimFixture


class RecordingHost:
    def __init__(self):
        self.queue_pairs = {}
        self.received = asyncio.Queue()
        self.receive = self.receive_directed = self.received.put_nowait


def test_external_host_exchanges_smps_and_sets_is_sm():
    async def run_test():
        fixture = await SimFixture.bring_up("star 2")
        host = RecordingHost()
        port = fixture.sim.attach_external_host("host1", host)
        port.send_smp(fixture.build_smp((1,), SmpAttribute.NODE_INFO)[HEADER_SIZE:])
        assert NodeInfo(Smp(await host.received.get()).data[Smp.payload.span]).node_type == 2  # the switch

        fixture.channel.send(fixture.build_smp(fixture.get_lid("host1"), SmpAttribute.SM_INFO))
        assert (await host.received.get()).slid == fixture.get_lid("host0")

        port.modify_capabilities(Capability.IS_SM, 0)
        response = port.process_local_mad(fixture.build_smp((), SmpAttribute.PORT_INFO)[HEADER_SIZE:])
        assert response[Smp.payload.span] == port.get_port_info().data
        assert port.get_port_info().capability_mask & Capability.IS_SM
        with pytest.raises(OperatorError):
            fixture.sim.attach_external_host("host1", RecordingHost())

    run_virtual(run_test())


def test_only_a_new_subnet_prefix_or_alias_guid_emits_gids_changed():
    async def run_test():
        fixture = await SimFixture.bring_up("star 2")
        port = fixture.sim.attach_external_host("host1", RecordingHost())
        path = fixture.get_path("host1")
        events = []
        fixture.sim.add_event_listener("host1", events.append)
        for _ in range(2):
            await fixture.set_port_info(path, gid_prefix=0xFEC0 << 48)
            await fixture.query_payload(path, SmpAttribute.GUID_INFO, 0, bytes(8) + (7).to_bytes(8))
        assert events == [PortEvent.GIDS_CHANGED] * 2
        assert port.get_gid(1) == 0xFEC0 << 112 | 7

    run_virtual(run_test())
