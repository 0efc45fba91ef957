"""The simulated umad interface, tested against the Linux kernel's semantics."""

import asyncio
import errno

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ibweave.sim.clock import run_virtual
from ibweave.sim.timing import Timing
from ibweave.transport.port import Registration
from ibweave.util.errors import OperatorError
from ibweave.wire.mad import Mad, MadClass, Method, Status
from ibweave.wire.sa import SaMad
from ibweave.wire.smp import Capability, NodeInfo, PortInfo, Smp, SmpAttribute
from ibweave.wire.umad import HEADER_SIZE, Header
from tests.sim.sim_fixture import MadClient, SimFixture
from tests.support.subnet import simulated

SA = MadClass.ADMINISTRATION


def assert_einval(channel, packet):
    with pytest.raises(OSError, match="Invalid argument"):
        channel.send(packet)


@simulated
async def test_timed_out_request_is_retried_then_returned_as_24_bytes():
    fixture = SimFixture("star 2")
    fixture.sim.silence("sw0")
    fixture.channel.send(packet := fixture.build_smp([1], SmpAttribute.NODE_INFO, retries=2, tid=0xAAAA_0000_0007))
    assert_einval(fixture.channel, packet)
    expired = await fixture.received.get()
    assert asyncio.get_running_loop().time() == pytest.approx(0.3)
    assert (Header.from_packet(expired).status, len(expired)) == (errno.ETIMEDOUT, HEADER_SIZE + 24)
    assert divmod(Mad(expired[HEADER_SIZE:]).tid, 1 << 32) != (0xAAAA, 7)
    assert Mad(expired[HEADER_SIZE:]).tid & 0xFFFFFFFF == 7
    assert fixture.sim.census[Method.GET, SmpAttribute.NODE_INFO] == 3


@simulated
async def test_late_and_unawaited_replies_are_discarded():
    fixture = SimFixture("star 2", timing=Timing(service_s=0.15))
    assert await fixture.send_smp([1], SmpAttribute.NODE_INFO) is None
    fixture.channel.send(fixture.build_smp([1], SmpAttribute.NODE_INFO, timeout_ms=0))
    await asyncio.sleep(1)
    assert fixture.received.empty()


@simulated
async def test_directed_routes_reach_63_hops_and_record_return_path():
    fixture = SimFixture("line 64")
    reply = await fixture.send_smp(fixture.get_path("sw62"), SmpAttribute.NODE_INFO)
    assert (
        NodeInfo(reply.data[Smp.payload.span]).node_guid == fixture.topology.node_guid[fixture.sim.resolve_node("sw62")]
    )
    assert (reply.direction, reply.hop_count, reply.hop_pointer) == (1, 63, 0)
    assert reply.data[Smp.return_path.span] == bytes([0, 1, *[2] * 62])
    assert_einval(fixture.channel, fixture.build_smp(fixture.get_path("sw63"), SmpAttribute.NODE_INFO))
    assert_einval(fixture.channel, fixture.build_smp([2], SmpAttribute.NODE_INFO))
    assert await fixture.send_smp([*fixture.get_path("host1"), 1], SmpAttribute.NODE_INFO) is None  # CAs do not forward


@simulated
async def test_burst_overflows_vl15_buffer():
    fixture = SimFixture("star 2")
    for _ in range(10):
        fixture.channel.send(fixture.build_smp([1], SmpAttribute.NODE_INFO))
    assert sum([not Header.from_packet(await fixture.received.get()).status for _ in range(10)]) == 4
    assert fixture.sim.counters.get_total(fixture.sim.resolve_port("sw0:1"), "vl15_dropped") == 6


@simulated
async def test_issm_and_methods_have_one_owner():
    fixture = SimFixture("star 2")
    first = fixture.open_sm_client("host1")
    first.port.advertise_sm()
    with pytest.raises(OperatorError):
        fixture.open_sm_client("host1")
    with pytest.raises(OperatorError):
        fixture.sim.attach("host1").advertise_sm()
    assert PortInfo(await fixture.query_payload([1, 2], SmpAttribute.PORT_INFO)).capability_mask & Capability.IS_SM
    first.port.kill()
    assert not PortInfo(await fixture.query_payload([1, 2], SmpAttribute.PORT_INFO)).capability_mask & Capability.IS_SM
    assert (await fixture.send_smp([1, 2], SmpAttribute.SM_INFO)).status == Status.UNSUPPORTED_ATTRIBUTE
    fixture.open_sm_client("host1").port.advertise_sm()


@simulated
async def test_sminfo_is_delivered_to_process_unless_frozen():
    fixture = SimFixture("line 2")
    remote_sm = fixture.open_sm_client("host1")
    remote_sm.port.freeze()
    assert await fixture.send_smp(fixture.get_path("host1"), SmpAttribute.SM_INFO) is None
    assert remote_sm.received.empty()
    remote_sm.port.unfreeze()
    await remote_sm.received.get()
    request_task = asyncio.create_task(fixture.send_smp(fixture.get_path("host1"), SmpAttribute.SM_INFO))
    request = await remote_sm.received.get()
    reply = Smp(request[HEADER_SIZE:]).replace(method=Method.GET_RESPONSE, direction=1, payload=5)
    remote_sm.channel.send(Header.from_packet(request).pack_for_reply() + reply)
    assert (await request_task).payload == 5


@simulated
async def test_failed_send_may_still_get_response():
    fixture = SimFixture("pair")
    fixture.port.spurious_error_count = 1
    with pytest.raises(OSError, match="Input/output"):
        fixture.channel.send(fixture.build_smp([1], SmpAttribute.NODE_INFO))
    assert Header.from_packet(await fixture.received.get()).status == 0


async def run_get_table_query(acknowledges):
    fixture = await SimFixture.bring_up("star 2")
    server = MadClient(fixture.sim, "host0", Registration(SA, 2, (Method.GET_TABLE,), rmpp=True))
    client = MadClient(fixture.sim, "host1", Registration(SA, 2, rmpp=acknowledges))
    query = SaMad.pack(base_version=1, mad_class=SA, class_version=2, method=Method.GET_TABLE, tid=9)
    client.channel.send(Header(timeout_ms=9000, qpn=1, lid=fixture.get_lid("host0")).pack() + query)
    request = await server.received.get()
    assert Header.from_packet(request).lid == fixture.get_lid("host1")
    header = Header.from_packet(request).pack_for_reply(2000, 1)
    mad = SaMad(request[HEADER_SIZE:]).replace(method=Method.GET_TABLE_RESPONSE)[:56]
    assert_einval(server.channel, header + mad + bytes(1000))  # too long without the Active flag
    response = header + SaMad(mad).replace(rmpp_active=1) + b"r" * 1000
    server.channel.send(response)
    return server, await client.received.get(), response


@simulated
async def test_rmpp_message_is_delivered_reassembled():
    server, received, _ = await run_get_table_query(acknowledges=True)
    assert received[HEADER_SIZE + 56 :] == b"r" * 1000
    await asyncio.sleep(10)
    assert server.received.empty()


@simulated
async def test_unacknowledged_rmpp_response_times_out_with_client_tid():
    server, received, response = await run_get_table_query(acknowledges=False)
    assert_einval(server.channel, response)
    expired = await server.received.get()
    assert Header.from_packet(expired).status == errno.ETIMEDOUT
    assert Mad(expired[HEADER_SIZE:]).tid == Mad(received[HEADER_SIZE:]).tid
    assert asyncio.get_running_loop().time() == pytest.approx(4, abs=0.1)


def test_same_seed_reproduces_losses_and_reordering():
    async def collect_answered_tids(seed):
        fixture = SimFixture("star 40", seed=seed)
        fixture.sim.set_packet_loss(0.2)
        fixture.sim.set_packet_jitter(0.01)
        for port_number in range(2, 41):
            fixture.channel.send(fixture.build_smp([1, port_number], SmpAttribute.NODE_INFO))
        packets = [await fixture.received.get() for _ in range(39)]
        return [Mad(packet[HEADER_SIZE:]).tid for packet in packets if not Header.from_packet(packet).status]

    answered = run_virtual(collect_answered_tids(1))
    assert answered == run_virtual(collect_answered_tids(1)) != run_virtual(collect_answered_tids(2))
    assert 10 < len(answered) < 39
    assert answered != sorted(answered)


@given(
    st.lists(
        st.tuples(
            st.lists(st.integers(0, 4), max_size=3),
            st.sampled_from(SmpAttribute),
            st.integers(0, 4) | st.integers(0, 2**32 - 1),
            st.binary(min_size=64, max_size=64),
        ),
        max_size=30,
    )
)
def test_any_set_gets_response_or_times_out(sets):
    async def main():
        fixture = await SimFixture.bring_up("line 2")
        for path, attribute, modifier, data in sets:
            reply = await fixture.send_smp([1, *path], attribute, modifier, data)
            assert reply is None or (reply.method, len(reply.data)) == (Method.GET_RESPONSE, 256)

    run_virtual(main())
