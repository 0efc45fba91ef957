"""IPoIB under ibweave's SM, in virtual time, with synthetic IP packets."""

import asyncio
import struct
from dataclasses import replace
from ipaddress import ip_address, ip_network
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ibweave.config.configuration import Configuration
from ibweave.config.partitions import parse_partitions
from ibweave.emulation.hosts import format_hosts_file, select_host_ports, select_interface_pair, start_hosts
from ibweave.fabric.builder import Builder
from ibweave.ipoib.connectivity_diagnosis import diagnose_connectivity, get_path_links
from ibweave.ipoib.frames import ARP, IPV6, compute_mgid
from ibweave.ipoib.ip_settings import IpRoute
from ibweave.ipoib.resolver import MAX_ENTRIES
from ibweave.sim.network.link_model import MULTICAST_QP
from ibweave.wire.mad import Method
from ibweave.wire.sa import JoinState, MCMemberRecord, SaAttribute
from tests.support.subnet import Subnet, simulated

IPV4_ADDRESS, IPV6_ADDRESS, LINK_LOCAL = range(3)
GROUP = ip_address("239.1.2.3").packed


def get_host_guid(host):
    """Return the port GUID of hostN in a generated topology."""
    return hex(0x0002C90300000003 + 2 * host)


TENANTS = f"""
    Default=0x7fff, ipoib : ALL=limited, SELF=full ;
    red=0x10, ipoib, mtu=5, indx0 : {get_host_guid(1)}=full, {get_host_guid(2)}=limited, {get_host_guid(3)}=limited ;
    blue=0x20, ipoib : {get_host_guid(4)}=full, {get_host_guid(5)}=full ;
    bare=0x30 : {get_host_guid(5)}=full, {get_host_guid(6)}=full ;
"""


def build_config(partitions):
    return replace(Configuration.from_options(), partitions=parse_partitions(partitions, Path("partitions.conf")))


async def start_network(fabric, partitions=None):
    subnet = await Subnet.bring_up(fabric, partitions and build_config(partitions))
    hosts = start_hosts(subnet.sim, select_host_ports(subnet.sim.fabric, ()))
    await subnet.wait_until_idle()
    return subnet, hosts


async def start_default_network(fabric):
    subnet, hosts = await start_network(fabric)
    return subnet, [host.interfaces["ib0"] for host in hosts]


def build_packet(destination, payload=b"hello"):
    if len(destination) == 4:
        return struct.pack(">BxH4xBB6x4s", 0x45, 20 + len(payload), 64, 17, destination) + payload
    return struct.pack(">IHBB16x16s", 6 << 28, len(payload), 17, 64, destination) + payload


def get_address(interface, address_index=IPV4_ADDRESS):
    return interface.settings.addresses[address_index].packed


def capture_received(interface):
    received = []
    interface.deliver = received.append
    return received


async def is_reachable(source, destination, address_index=IPV4_ADDRESS, size=5):
    received = capture_received(destination)
    sent = build_packet(get_address(destination, address_index), bytes(size))
    source.send(sent)
    await asyncio.sleep(1.5)
    return received == [sent]


def capture_queries(interface):
    queries = []
    query_sa = interface.ca_port.query_sa
    interface.ca_port.query_sa = lambda query: queries.append(query) or query_sa(query)
    return queries


def capture_sends(interface):
    sent = []
    send = interface.ring.send
    interface.ring.send = lambda request: sent.append(request) or send(request)
    return sent


@pytest.mark.parametrize("address_index", [IPV4_ADDRESS, IPV6_ADDRESS, LINK_LOCAL])
@simulated
async def test_packets_cross_five_switches(address_index):
    subnet, (source, *intermediate, destination) = await start_default_network("line 5")
    received_by_intermediate = capture_received(intermediate[0])
    assert await is_reachable(source, destination, address_index, size=2000)
    assert await is_reachable(destination, source, address_index)
    assert received_by_intermediate == []
    assert subnet.sim.counters.get_total(subnet.sim.resolve_port("sw2:3"), "transmit_words") > 500
    assert (len(source.ring), source.statistics.zero_length_sends > 0) == (0, True)


@simulated
async def test_first_ipv6_solicitation_is_delivered():
    _, (source, *_, destination) = await start_default_network("line 5")
    sent = capture_sends(source)
    assert await is_reachable(source, destination, IPV6_ADDRESS)
    assert sum(request.qpn == MULTICAST_QP for request in sent) == 1


@simulated
async def test_sa_queries_use_linux_component_masks():
    subnet, (source, destination) = await start_default_network("star 2")
    queries = capture_queries(source)
    source.groups.start()
    await subnet.wait_until_idle()
    assert await is_reachable(source, destination, IPV6_ADDRESS)
    source.configure(replace(source.settings, addresses=source.settings.addresses[:1]))
    await subnet.wait_until_idle()
    assert queries[0][:3] == (Method.SET, SaAttribute.MEMBER, 0x10083)
    assert {query[:3] for query in queries[1:]} == {
        (Method.SET, SaAttribute.MEMBER, 0x173F7),
        (Method.GET, SaAttribute.PATH, 0x340C),
        (Method.DELETE, SaAttribute.MEMBER, 0x10003),
    }
    joins = [MCMemberRecord(query.record) for query in queries if query.method == Method.SET]
    assert {join.join_state for join in joins} == {JoinState.FULL, JoinState.SEND_ONLY_FULL}


@simulated
async def test_arp_is_answered_and_renewed_by_unicast_while_traffic_flows():
    _, (source, destination) = await start_default_network("star 2")
    source_sends = capture_sends(source)
    destination_sends = capture_sends(destination)
    assert await is_reachable(source, destination)
    await asyncio.sleep(60)
    assert await is_reachable(source, destination)
    assert [bool(request.dgid) for request in source_sends if request.payload.startswith(ARP)] == [True, False]
    assert [(request.dlid, request.qpn) for request in destination_sends] == [
        (source.ca_port.port_info.lid, source.queue_pair.qpn)
    ] * 2


@simulated
async def test_moved_address_is_resolved_again():
    _, (source, old, new) = await start_default_network("star 3")
    assert await is_reachable(source, old)
    moved = old.settings
    old.configure(new.settings)
    new.configure(moved)
    await asyncio.sleep(30)
    assert not await is_reachable(source, new)
    await asyncio.sleep(2)
    assert await is_reachable(source, new)


@simulated
async def test_queues_and_caches_are_bounded():
    _, (source, destination) = await start_default_network("star 2")
    received = capture_received(destination)
    for number in range(100):
        source.send(build_packet(get_address(destination), bytes([number])))
    await asyncio.sleep(1)
    assert [each[-1] for each in received] == [0, 1, 2]
    for number in range(MAX_ENTRIES + 100):
        source.send(build_packet(bytes([10, 0, 1 + number // 256, number % 256])))
    assert source.statistics.dropped_unresolved == 97 + 100
    source.neighbors.clear()
    assert source.statistics.dropped_unresolved == 97 + MAX_ENTRIES + 100
    assert await is_reachable(source, destination)


@simulated
async def test_multicast_reaches_members_and_broadcast_reaches_all_except_sender():
    subnet, (sender, member, non_member) = await start_default_network("line 3")
    before = member.settings
    member.configure(replace(before, groups=frozenset([GROUP])))
    sender.send(build_packet(GROUP))  # makes it a send-only member
    await subnet.wait_until_idle()
    received_by_host = [capture_received(each) for each in (sender, member, non_member)]
    sender.send(build_packet(GROUP))
    sender.send(broadcast := build_packet(ip_address("10.0.255.255").packed))
    await subnet.wait_until_idle()
    assert received_by_host == [[], [build_packet(GROUP), broadcast], [broadcast]]

    member.configure(before)
    await subnet.wait_until_idle()
    arrivals = subnet.sim.counters.get_total(member.ca_port.port, "multicast_receive_packets")
    sender.send(build_packet(GROUP))
    assert subnet.sim.counters.get_total(member.ca_port.port, "multicast_receive_packets") == arrivals
    assert compute_mgid(GROUP, 0x7FFF) not in dict(member.queue_pair.groups)


@simulated
async def test_routed_packet_is_sent_to_gateway():
    _, (source, gateway) = await start_default_network("pair")
    source.configure(replace(source.settings, routes=(IpRoute(ip_network("10.9.0.0/16"), get_address(gateway)),)))
    received = capture_received(gateway)
    source.send(routed_packet := build_packet(bytes([10, 9, 0, 1])))
    await asyncio.sleep(1)
    assert received == [routed_packet]


@simulated
async def test_partitions_restrict_connectivity():
    _, hosts = await start_network("star 7", TENANTS)
    assert [list(hosts[n].interfaces) for n in (0, 1, 4)] == [["ib0"], ["ib0", "ib0.ffff"], ["ib0", "ib0.8020"]]
    for source, destination in ((0, 4), (1, 2), (3, 1), (4, 5)):
        local, remote = select_interface_pair(hosts[source], hosts[destination])
        assert await is_reachable(local, remote)
        assert diagnose_connectivity(local, remote) is None
    for source, destination in ((2, 3), (1, 4)):  # two limited members; different partitions
        for local in hosts[source].interfaces.values():
            for remote in hosts[destination].interfaces.values():
                assert not await is_reachable(local, remote)
        assert "full member" in diagnose_connectivity(*select_interface_pair(hosts[source], hosts[destination]))
    assert "Partition 0x0030" in diagnose_connectivity(*select_interface_pair(hosts[5], hosts[6]))


@simulated
async def test_fabric_drops_packets_between_limited_members_with_cached_path():
    subnet, hosts = await start_network("star 7", TENANTS)
    local = hosts[2].interfaces["ib0"]
    remote = hosts[3].interfaces["ib0"]
    local.neighbors.set_value(get_address(remote), remote.link_address)
    local.paths.set_value(remote.queue_pair.gid, (remote.ca_port.port_info.lid, 0))
    subnet.sim.drops.clear()
    assert not await is_reachable(local, remote)
    assert "P_Key 0x0010" in subnet.sim.drops[0].reason


@simulated
async def test_broadcast_group_sets_mtu():
    _, hosts = await start_network("star 7", TENANTS)
    local, remote = select_interface_pair(hosts[1], hosts[2])
    assert (local.mtu, hosts[0].interfaces["ib0"].mtu) == (4092, 2044)
    assert await is_reachable(local, remote, size=4072)
    assert not await is_reachable(local, remote, size=4073)
    assert local.statistics.dropped_as_too_long == 1


@simulated
async def test_carrier_tracks_partition_membership():
    subnet, hosts = await start_network("star 7", TENANTS)
    local, remote = select_interface_pair(hosts[4], hosts[5])
    subnet.master.service.set_config(build_config(TENANTS.replace(f"{get_host_guid(4)}=full,", "")))
    await subnet.wait_until_idle()
    assert local.mtu == 0
    subnet.master.service.set_config(build_config(TENANTS))
    await subnet.wait_until_idle(2)
    assert await is_reachable(local, remote)


@simulated
async def test_rejected_join_is_retried_until_group_exists():
    subnet, hosts = await start_network("star 2", "Default=0x7fff : ALL=full ;")
    local, remote = select_interface_pair(*hosts)
    queries = capture_queries(local)
    await asyncio.sleep(100)
    assert (local.mtu, len(queries)) == (0, 9)  # after 1, 2, 4, 8 and then every 16 seconds
    subnet.master.service.set_config(Configuration.from_options())
    await asyncio.sleep(17)
    assert await is_reachable(local, remote)


@simulated
async def test_link_failure_is_rerouted_and_corrupted_lft_entry_is_diagnosed():
    subnet, (source, *_, destination) = await start_default_network("fattree3 4")
    assert await is_reachable(source, destination)
    subnet.sim.cut(get_path_links(source, destination)[2][0])
    await subnet.wait_until_idle()
    assert await is_reachable(source, destination)

    fabric = subnet.sim.fabric
    _, in_port = get_path_links(source, destination)[2]
    subnet.sim.corrupt_lft_entry(int(fabric.port_node[in_port]), destination.ca_port.port_info.lid, 255)
    assert not await is_reachable(source, destination)
    assert f"dropped at {fabric.format_port(in_port)}: the LFT" in diagnose_connectivity(source, destination)


@simulated
async def test_broken_path_to_sa_is_diagnosed():
    subnet, (sm_interface, source, destination) = await start_default_network("line 3")
    subnet.sim.corrupt_lft_entry(subnet.sim.resolve_node("sw1"), sm_interface.ca_port.port_info.lid, 255)
    assert not await is_reachable(source, destination)
    await asyncio.sleep(2)
    assert 'queries are dropped at "sw1"' in diagnose_connectivity(source, destination)


@simulated
async def test_traffic_continues_without_master_and_hosts_rejoin_after_failover():
    subnet, (_, source, destination, third) = await start_default_network("line 4")
    assert await is_reachable(source, destination)
    subnet.master.kill()
    await asyncio.sleep(60)
    assert await is_reachable(source, destination)
    assert not await is_reachable(source, third)  # a new destination needs a PathRecord query

    queries = capture_queries(destination)
    subnet.start_sm("host3")
    await subnet.wait_until_idle(5)
    assert MCMemberRecord(queries[0].record).mgid == destination.groups.broadcast_mgid
    assert await is_reachable(source, third)
    assert await is_reachable(third, destination, IPV6_ADDRESS)


FAULTS = {
    "replug": lambda sim, host: (sim.cut(host), sim.connect_link(host)),
    "reboot": lambda sim, host: sim.reboot(host, 0.5),
    "reboot a switch": lambda sim, host: sim.reboot("sw1"),
    "lose": lambda sim, host: sim.set_packet_loss(0.3),
}


@settings(max_examples=15)
@given(
    st.lists(st.tuples(st.sampled_from(list(FAULTS)), st.integers(1, 2), st.sampled_from([0, 0.011, 2])), max_size=5)
)
@simulated
async def test_connectivity_recovers_after_random_faults(faults):
    subnet, (_, source, destination) = await start_default_network("line 3")
    for name, host, delay_s in faults:
        FAULTS[name](subnet.sim, f"host{host}")
        for _ in range(70):
            source.send(build_packet(get_address(destination)))
        await asyncio.sleep(delay_s)
    subnet.sim.set_packet_loss(0)
    await subnet.wait_until_idle(40)
    assert await is_reachable(source, destination)
    assert await is_reachable(destination, source, IPV6_ADDRESS)
    await asyncio.sleep(1)
    assert len(source.ring) == len(destination.ring) == 0


@settings(max_examples=5)
@given(st.lists(st.tuples(st.sampled_from([b"", b"\x45", b"\x60", ARP, IPV6]), st.binary(max_size=90)), min_size=20))
@simulated
async def test_malformed_packets_do_not_break_connectivity(fragments):
    _, (source, destination) = await start_default_network("pair")
    for start, rest in fragments:
        source.send(start + rest)
        source.queue_pair.send(destination.ca_port.port_info.lid, destination.queue_pair.qpn, start + rest)
    await asyncio.sleep(5)
    assert await is_reachable(source, destination)


@simulated
async def test_hosts_get_safe_and_distinct_names():
    builder = Builder()
    for name in ("Node1 HCA-1", "node1 HCA-2", "../$(x)\n#", "7", "localhost"):
        builder.add_ca(name)
        builder.add_link(name, "switch")
    _, hosts = await start_network(builder.build())
    names = [host.name for host in hosts]
    assert (names[0], len(set(names))) == ("node1", 5)
    assert all(name[0].isalpha() and name.replace("-", "").isalnum() for name in names)
    assert format_hosts_file(hosts).count(" localhost\n") == 2
    assert "10.0.0.1 node1 node1.ffff\nfd00:7fff::1 node1 node1.ffff\n" in format_hosts_file(hosts)
