"""Datagram delivery, and the results of `checks` on the same tables."""

import asyncio
import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ibweave.sim import checks
from ibweave.sim.clock import run_virtual
from ibweave.sim.network.forwarding import trace_route
from ibweave.sim.network.link_model import MULTICAST_QP
from ibweave.wire.smp import PortState, SmpAttribute
from tests.sim.sim_fixture import SimFixture
from tests.support.subnet import simulated

MLID = 0xC000
MGID = 0xFF12 << 112
RING = "torus 4 1 1 1"


async def send_datagram(fixture, size=100, **options):
    """Send from host0 to host2. Return the drop messages and the delivered payloads."""
    arrived = []
    sender, receiver = (fixture.sim.create_queue_pair(host, arrived.append, q_key=5) for host in ("host0", "host2"))
    drops = sender.send(fixture.get_lid("host2"), receiver.qpn, bytes(size), **options)
    await asyncio.sleep(0.01)
    return [drop.format_message(fixture.sim.fabric) for drop in drops], [datagram.payload for datagram in arrived]


async def set_pkeys(fixture, name, *pkeys):
    port_number = int(fixture.topology.port_number[fixture.sim.resolve_port(name)])
    await fixture.query_payload(
        fixture.get_path(name), SmpAttribute.PKEY_TABLE, port_number << 16, struct.pack(f">{len(pkeys)}H", *pkeys)
    )


async def set_mft_entry(fixture, switch, *port_numbers):
    await fixture.query_payload(
        fixture.get_path(switch), SmpAttribute.MULTICAST_FORWARDING, 0, sum(1 << n for n in port_numbers).to_bytes(2)
    )
    await fixture.set_switch_info(fixture.get_path(switch), multicast_top=MLID)


@simulated
async def test_datagram_is_delivered_and_counted_on_every_link():
    fixture = await SimFixture.bring_up("line 3")
    assert checks.find_problems(fixture.sim) == []
    assert await send_datagram(fixture, 2048) == ([], [bytes(2048)])
    total = fixture.sim.counters.get_total
    port = fixture.sim.resolve_port
    assert total(port("sw1:2"), "receive_words") == total(port("sw1:3"), "transmit_words") == (2048 + 32) // 4
    assert (total(port("host2"), "receive_packets"), total(port("host1"), "receive_packets")) == (1, 0)


@simulated
async def test_counter_increases_at_configured_rate():
    fixture = SimFixture("pair")
    fixture.sim.counters.set_rates(1, symbol_errors=10)
    await asyncio.sleep(3)
    fixture.sim.counters.set_rates(1, symbol_errors=0)
    await asyncio.sleep(3)
    assert fixture.sim.counters.get_total(1, "symbol_errors") == 30


async def set_limited_membership(fixture):
    for host in ("host0", "host2"):
        await set_pkeys(fixture, host, 0x7FFF)


async def enforce_pkey(fixture, port, key, **direction):
    await set_pkeys(fixture, port, key)
    await fixture.configure_port(port, **direction)


@pytest.mark.parametrize(
    ("inject_fault", "options", "port_name", "expected_reason"),
    [
        (lambda fixture: fixture.sim.cut("sw1:3"), {}, "sw1:3", "link is down"),
        (lambda fixture: fixture.configure_port("sw1:3", state=PortState.DOWN), {}, "sw1:3", "Init, not Active"),
        (
            lambda fixture: fixture.sim.corrupt_lft_entry("sw1", fixture.get_lid("host2"), 255),
            {},
            "sw1:2",
            "no port for LID",
        ),
        (lambda fixture: fixture.sim.corrupt_lft_entry("sw1", fixture.get_lid("host2"), 1), {}, "host1", "DLID"),
        (lambda fixture: fixture.set_switch_info(fixture.get_path("sw1"), linear_top=1), {}, "sw1:2", "LinearFDBTop"),
        (lambda fixture: fixture.configure_port("sw1:3", neighbor_mtu=2), {"size": 513}, "sw1:3", "MTU of 512"),
        (lambda fixture: None, {"sl": 1}, "host0", "maps to VL 1"),
        (lambda fixture: None, {"q_key": 6}, "host2", "Q_Key 0x6"),
        (lambda fixture: set_pkeys(fixture, "host2", 0x8001), {}, "host2", "not in partition 0x7fff"),
        (set_limited_membership, {}, "host2", "both limited"),
        (lambda fixture: enforce_pkey(fixture, "sw0:1", 0x7FFF, enforce_inbound=1), {}, "sw0:1", "inbound enforcement"),
        (
            lambda fixture: enforce_pkey(fixture, "sw2:1", 0x8001, enforce_outbound=1),
            {},
            "sw2:1",
            "outbound enforcement",
        ),
    ],
)
@simulated
async def test_drop_reports_port_and_reason(inject_fault, options, port_name, expected_reason):
    fixture = await SimFixture.bring_up("line 3")
    assert (await send_datagram(fixture))[1]  # fills the route cache, so that a missing invalidation fails the test
    if awaitable := inject_fault(fixture):
        await awaitable
    (drop,), arrived = await send_datagram(fixture, **options)
    assert arrived == []
    assert fixture.topology.format_port(fixture.sim.resolve_port(port_name)) in drop
    assert expected_reason in drop


@simulated
async def test_multicast_follows_the_tree_to_attached_queue_pairs():
    fixture = await SimFixture.bring_up("line 3")
    receivers = []
    for switch, port_numbers in (("sw0", [2]), ("sw1", [1, 2, 3]), ("sw2", [1, 2])):
        await set_mft_entry(fixture, switch, *port_numbers)
    queue_pairs = [fixture.sim.create_queue_pair(f"host{i}", lambda _, i=i: receivers.append(i)) for i in range(3)]
    queue_pairs[0].attach_multicast(MGID, MLID)
    queue_pairs[1].attach_multicast(MGID + 1, MLID)
    queue_pairs[2].attach_multicast(MGID, MLID)
    assert queue_pairs[0].send(MLID, MULTICAST_QP, b"hello", dgid=MGID) == []
    await asyncio.sleep(0.01)
    assert receivers == [0, 2]
    await fixture.set_switch_info(fixture.get_path("sw1"), multicast_top=MLID - 1)
    assert len(queue_pairs[0].send(MLID, MULTICAST_QP, b"hello", dgid=MGID)) == 1


def get_clockwise_port(fixture, switch):
    next_switch = fixture.sim.resolve_node(f"sw{(switch + 1) % 4}-0-0")
    ports = fixture.sim.hardware.get_node_ports(fixture.sim.resolve_node(f"sw{switch}-0-0"))
    return next(p for p in ports[1:] if fixture.topology.port_node[fixture.topology.peer[p]] == next_switch)


def route_clockwise(fixture):
    for switch in range(4):
        port_number = fixture.topology.port_number[get_clockwise_port(fixture, switch)]
        for host in {0, 1, 2, 3} - {switch}:
            fixture.sim.corrupt_lft_entry(f"sw{switch}-0-0", fixture.get_lid(f"host{host}"), port_number)


@simulated
async def test_ring_has_credit_loop_on_one_vl_but_not_with_per_destination_vls():
    fixture = await SimFixture.bring_up(RING)
    sim = fixture.sim
    assert checks.find_credit_loop(sim) == checks.find_credit_loop(sim, lambda sources, destinations: 0) == []
    route_clockwise(fixture)
    assert checks.find_unreachable_pairs(sim) == checks.find_forwarding_loops(sim) == []
    assert len(checks.find_credit_loop(sim)) == len(checks.find_credit_loop(sim, lambda sources, destinations: 0)) == 4

    def get_destination_sl(sources, destinations):  # with a VL per destination, only a forwarding loop forms a cycle
        return np.where(sim.fabric.is_switch_port(destinations), 0, 1 + sim.fabric.lid[destinations] // 2)

    assert checks.find_credit_loop(sim, get_destination_sl) == []
    for switch in range(4):
        await fixture.query_payload(fixture.get_path(f"sw{switch}-0-0"), SmpAttribute.SL_TO_VL, 3 << 16, bytes(64))
    assert checks.find_credit_loop(sim, get_destination_sl)


@simulated
async def test_multicast_ring_is_credit_loop():
    fixture = await SimFixture.bring_up(RING)
    for switch in range(4):
        assert checks.find_credit_loop(fixture.sim) == []
        await set_mft_entry(
            fixture, f"sw{switch}-0-0", int(fixture.topology.port_number[get_clockwise_port(fixture, switch)])
        )
    assert checks.find_credit_loop(fixture.sim)
    assert "loop" in trace_route(fixture.sim.hardware, fixture.topology.origin, MLID, 0, 0xFFFF).drops[0].reason


def test_lft_block_that_creates_loop_raises_assertion_error():
    async def main():
        fixture = await SimFixture.bring_up("line 3")
        checks.forbid_loops(fixture.sim)
        table = bytearray(await fixture.query_payload(fixture.get_path("sw1"), SmpAttribute.LINEAR_FORWARDING))
        await fixture.query_payload(fixture.get_path("sw1"), SmpAttribute.LINEAR_FORWARDING, 0, bytes(table))
        table[fixture.get_lid("host2")] = 2
        await fixture.query_payload(fixture.get_path("sw1"), SmpAttribute.LINEAR_FORWARDING, 0, bytes(table))

    with pytest.raises(AssertionError, match=r"block 0 of sw1 .*forwarding loop"):
        run_virtual(main())


@simulated
async def test_checks_report_inactive_ports_invalid_lids_and_mismatched_links():
    fixture = await SimFixture.bring_up("line 3")
    sim = fixture.sim
    await fixture.configure_port("sw0:2", operational_vls=2)
    assert checks.find_mismatched_links(sim) == [sim.resolve_port("sw0:2")]
    await fixture.configure_port("host1", lid=fixture.get_lid("host2"), state=PortState.DOWN)
    assert checks.find_invalid_lid_ports(sim) == [sim.resolve_port("host1"), sim.resolve_port("host2")]
    assert checks.inactive_ports(sim) == [sim.resolve_port("sw1:1"), sim.resolve_port("host1")]
    assert len(checks.find_problems(sim)) == 4
    sim.cut("sw0:2")
    assert checks.find_problems(sim) == []  # only the reachable ports are checked


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(1, 14), st.integers(0, 5)), max_size=6))
def test_unreachable_pairs_match_traced_routes(corruptions):
    async def main():
        fixture = await SimFixture.bring_up("fattree2 4")
        sim = fixture.sim
        end_ports = fixture.topology.get_end_ports().tolist()
        for switch, lid, port_number in corruptions:
            sim.corrupt_lft_entry(int(fixture.topology.switches[switch]), lid, port_number)
        expected_pairs = {
            (a, b)
            for a in end_ports
            for b in end_ports
            if trace_route(sim.hardware, a, fixture.get_lid(b), 0, 0xFFFF).drops
        }
        assert set(checks.find_unreachable_pairs(sim, limit=1000)) == expected_pairs

    run_virtual(main())
