from itertools import permutations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ibweave.config.qos import MatchRule, PortGroup, QosLevel, QosPolicy
from ibweave.fabric.builder import Builder
from ibweave.fabric.per_port import PerPort
from ibweave.ipoib.sa_client import SaQuery, build_path_query
from ibweave.sa import error_codes
from ibweave.sa.records import path_record
from ibweave.wire.mad import Method
from ibweave.wire.rates import MTU_BYTES, RATE_GBPS
from ibweave.wire.sa import MultiPathRecord, PathRecord, SaAttribute, SaStatus, Selector
from ibweave.wire.smp import Capability2, PortInfo
from tests.sa.sa_fixture import BROADCAST, build_star, create_sa_fixture

TENANTS = """
Default=0x7fff, ipoib: ALL=limited, SELF=full;
red=0x10, ipoib: {1}=full, {2}=limited, {3}=limited;
blue=0x20, ipoib, sl=3: {4}=full, {5}=full;
"""


def query_path(fixture, source, destination, requester=None, **values):
    endpoints = {"sgid": fixture.get_gid(source), "dgid": fixture.get_gid(destination)}
    status, records = fixture.send_query(
        requester or source, SaQuery.from_fields(Method.GET, SaAttribute.PATH, PathRecord, **endpoints, **values)
    )
    return status or PathRecord(records[0])


def trace_route(fixture, source, destination):
    fabric = fixture.fabric
    port = source
    while True:
        remote = fabric.peer[port]
        yield from (port, remote)
        if remote == destination:
            return
        node = fabric.port_node[remote]
        port = (
            fabric.first_port[node]
            + fixture.snapshot.routes.lfts[fixture.get_lid(destination), fabric.switch_index[node]]
        )


@given(st.data())
def test_path_has_minimum_mtu_and_rate_of_its_route(data):
    links = st.sampled_from(["4xEDR", "4xEDR", "4xFDR", "1xSDR", "4xQDR"])
    mtus = st.sampled_from([1024, 2048, 4096])
    builder = Builder()
    for leaf in range(3):
        builder.add_switch(f"leaf{leaf}", mtu=data.draw(mtus))
        for host in (f"h{leaf}a", f"h{leaf}b"):
            builder.add_ca(host, mtu=data.draw(mtus))
            builder.add_link(host, f"leaf{leaf}", data.draw(links))
        for spine in ("spine0", "spine1"):
            builder.add_switch(spine, mtu=data.draw(mtus))
            builder.add_link(f"leaf{leaf}", spine, data.draw(links))
    fixture = create_sa_fixture(builder.build())
    for source, destination in permutations(fixture.ca_ports, 2):
        forward, reverse = (
            list(trace_route(fixture, *endpoints)) for endpoints in ((source, destination), (destination, source))
        )
        path = query_path(fixture, source, destination)
        assert (path.slid, path.dlid, path.reversible) == (fixture.get_lid(source), fixture.get_lid(destination), 1)
        assert RATE_GBPS[path.rate] == fixture.fabric.get_link_gbps(np.array(forward)).min()
        assert path.mtu == PortInfo.mtu_cap.get_column(fixture.fabric.port_info[forward + reverse]).min()


@pytest.mark.parametrize("fabric", ["pair", "fattree2 4"])
def test_get_and_get_table_agree_by_gid_and_by_lid(fabric):
    fixture = create_sa_fixture(fabric)
    requester = fixture.ca_ports[1]
    endpoints = fixture.fabric.get_end_ports()
    paths = fixture.query_table(requester, SaAttribute.PATH, PathRecord)
    assert len({(path.slid, path.dlid) for path in paths}) == len(paths) == len(endpoints) ** 2
    for path in paths:
        assert (path.hop_limit, path.lifetime, path.pkey) == (0, 18 * (path.slid != path.dlid), 0xFFFF)
        for names in (("sgid", "dgid"), ("slid", "dlid"), ("sgid", "dlid"), ("sgid", "slid", "dgid", "dlid")):
            query = SaQuery.from_fields(
                Method.GET, SaAttribute.PATH, PathRecord, **{name: getattr(path, name) for name in names}
            )
            assert fixture.send_query(requester, query).records == [path.data]


def test_response_uses_source_address_of_request():
    fixture = create_sa_fixture()
    source, destination = fixture.ca_ports[1:3]
    address = {"qpn": 0x123, "sl": 5, "path_bits": 1, "grh_present": 1, "gid": bytes(range(16)), "pkey_index": 3}
    for query in (
        build_path_query(fixture.get_gid(source), fixture.get_gid(destination)),
        SaQuery(Method.GET, SaAttribute.CLASS_PORT_INFO),
    ):
        request = fixture.build_packet(source, query._replace(sa_key=1), **address)
        (reply,) = fixture.exchange_packets([request])
        assert (reply[:64], reply[72:80], reply[100:108]) == (request[:64], request[72:80], bytes(8))


@pytest.mark.parametrize(
    ("link", "capabilities", "gbps"),
    [
        ("4xNDR", Capability2.NDR, 400),
        ("4xNDR", 0, 300),
        ("2xEDR", Capability2.WIDTH_2X, 50),
        ("2xEDR", 0, 40),
        ("2xFDR", Capability2.HDR, 25),
        ("8xNDR", Capability2.HDR, 600),
    ],
)
def test_path_uses_only_rate_codes_that_port_supports(link, capabilities, gbps):
    fabric = build_star(3, h1=link, h2=link)
    hosts = fabric.get_ca_ports()
    info = fabric.port_info[hosts]
    PortInfo.capability_mask.set_column(info, PortInfo.capability_mask.get_column(info) | 0x8000)
    PortInfo.capability_mask2.set_column(info, [0, capabilities, 0xFFFF & ~Capability2.EXTENDED_SPEEDS_2])
    fabric.port_info[hosts] = info
    fixture = create_sa_fixture(fabric)
    assert RATE_GBPS[query_path(fixture, *fixture.ca_ports[1:3]).rate] == gbps


def test_max_rate_enum_limits_rate_codes():
    fixture = create_sa_fixture(build_star(3, h1="4xNDR", h2="4xNDR"), max_rate_enum=16)
    assert RATE_GBPS[query_path(fixture, *fixture.ca_ports[1:3]).rate] == 100


def test_mtu_rate_and_lifetime_selectors():
    fixture = create_sa_fixture()
    endpoints = fixture.ca_ports[1:3]
    assert MTU_BYTES[query_path(fixture, *endpoints, mtu_selector=Selector.BELOW, mtu=4).mtu] == 1024
    assert RATE_GBPS[query_path(fixture, *endpoints, rate_selector=Selector.BELOW, rate=16).rate] == 80
    assert query_path(fixture, *endpoints, rate_selector=Selector.EXACTLY, rate=3).rate == 3
    assert query_path(fixture, *endpoints, lifetime_selector=Selector.BELOW, lifetime=10).lifetime == 9
    assert query_path(fixture, *endpoints, rate_selector=Selector.ABOVE, rate=16) == SaStatus.NO_RECORDS
    assert query_path(fixture, *endpoints, mtu_selector=Selector.EXACTLY, mtu=9) == SaStatus.INVALID_REQUEST
    assert query_path(fixture, *endpoints, service_low=1) == SaStatus.INSUFFICIENT_COMPONENTS
    assert query_path(fixture, *endpoints, slid=fixture.get_lid(endpoints[1])) == SaStatus.INVALID_REQUEST


def test_paths_stay_within_partitions():
    fixture = create_sa_fixture(partitions=TENANTS, qos=None)
    sm_port, red_server, red, other_red, blue, other_blue = fixture.ca_ports
    assert (query_path(fixture, red, red_server).pkey, query_path(fixture, red_server, red).pkey) == (0x0010, 0x8010)
    assert query_path(fixture, red, red_server, pkey=0x8010).pkey == 0x8010
    assert query_path(fixture, red, sm_port).pkey == 0x7FFF
    for status in (
        query_path(fixture, red, other_red),
        query_path(fixture, red_server, blue),
        query_path(fixture, red, red_server, pkey=0xFFFF),
        query_path(fixture, blue, other_blue, requester=red),
    ):
        assert status == SaStatus.NO_RECORDS
    assert {path.dlid for path in fixture.query_table(red, SaAttribute.PATH, PathRecord)} == set(
        map(fixture.get_lid, (sm_port, red_server, red))
    )
    fixture.load_partitions(TENANTS.replace("{2}=limited, ", ""))
    assert query_path(fixture, red, red_server) == SaStatus.NO_RECORDS


def test_qos_policy_sets_sl_and_limits():
    fabric = build_star()
    storage = int(fabric.port_guid[fabric.get_ca_ports()[5]])
    rules = (
        MatchRule(QosLevel("mpi", 2, packet_life=9), service_ids=((0x1060000, 0x106FFFF),)),
        MatchRule(QosLevel("slow", 4, 3, 3), destinations=(PortGroup("storage", ((storage, storage),)),)),
        MatchRule(QosLevel("elsewhere", 1, pkeys=((0x30, 0x30),)), qos_classes=((7, 7),)),
    )
    fixture = create_sa_fixture(fabric, qos=QosPolicy(QosLevel("default", 1), rules))
    source, plain, *_, storage = fixture.ca_ports[1:]
    assert query_path(fixture, source, plain, service_high=0, service_low=5).sl == 1
    mpi = query_path(fixture, source, plain, service_high=0, service_low=0x1061234)
    assert (mpi.sl, mpi.lifetime, mpi.service_low) == (2, 9, 0x1061234)
    slow = query_path(fixture, source, storage)
    assert (slow.sl, MTU_BYTES[slow.mtu], RATE_GBPS[slow.rate]) == (4, 1024, 10)
    assert (
        query_path(fixture, source, storage, sl=0)
        == query_path(fixture, source, plain, qos_class=7)
        == SaStatus.NO_RECORDS
    )


def test_sl_discarded_on_isl_has_no_path():
    fixture = create_sa_fixture("fattree2 4")
    tables = PerPort(fixture.fabric.port_count, b"")
    isl_ports = fixture.fabric.get_linked_ports()
    isl_ports = isl_ports[
        fixture.fabric.is_switch_port(isl_ports) & fixture.fabric.is_switch_port(fixture.fabric.peer[isl_ports])
    ]
    tables[isl_ports] = bytes([0x01, 0x2F, 0, 0, 0, 0, 0, 0])
    fixture.publish_snapshot(sl_to_vl=tables)
    first, same_leaf, *_, last = fixture.ca_ports
    assert (query_path(fixture, first, last, sl=2).sl, query_path(fixture, first, same_leaf, sl=3).sl) == (2, 3)
    assert query_path(fixture, first, last, sl=3) == SaStatus.NO_RECORDS


def set_lmc(fabric, lmc):
    endpoints = fabric.get_end_ports()
    fabric.lid[endpoints] = (1 + np.arange(len(endpoints))) << lmc
    fabric.lmc[fabric.get_ca_ports()] = lmc
    return fabric


def test_lmc_gives_disjoint_paths_first():
    fixture = create_sa_fixture(set_lmc(build_star(), 2), lmc=2)
    source, destination = fixture.ca_ports[1:3]
    endpoints = {"sgid": fixture.get_gid(source), "dgid": fixture.get_gid(destination)}
    paths = fixture.query_table(source, SaAttribute.PATH, PathRecord, **endpoints)
    offsets = [(path.slid - fixture.get_lid(source), path.dlid - fixture.get_lid(destination)) for path in paths]
    assert offsets[:4] == [(i, i) for i in range(4)]
    assert len(set(offsets)) == 16
    assert [path.preference for path in paths] == [0] * 4 + [2] * 12
    assert len(fixture.query_table(source, SaAttribute.PATH, PathRecord, **endpoints, path_count=3)) == 3
    assert query_path(fixture, source, destination).data == paths[0].data
    assert (
        query_path(fixture, source, destination, dlid=fixture.get_lid(destination) + 3).dlid
        == fixture.get_lid(destination) + 3
    )


def test_search_without_matches_stops_at_lid_pair_limit(monkeypatch):
    monkeypatch.setattr(path_record, "MAX_LID_PAIRS", 500)
    fixture = create_sa_fixture(set_lmc(build_star(), 2), lmc=2)
    query = SaQuery.from_fields(Method.GET_TABLE, SaAttribute.PATH, PathRecord, pkey=0x1234, path_count=1)
    assert fixture.send_query(fixture.ca_ports[1], query).status == SaStatus.NO_RESOURCES


def test_multipath_prefers_pairs_with_no_port_in_common():
    fixture = create_sa_fixture()
    a, b, c, d = fixture.ca_ports[1:5]
    query = SaQuery.from_fields(
        Method.GET_MULTI, SaAttribute.MULTIPATH, MultiPathRecord, source_count=2, destination_count=2, path_count=2
    )

    def send_multipath(*gids):
        return fixture.send_query(a, query._replace(record=query.record + b"".join(gid.to_bytes(16) for gid in gids)))

    paths = map(PathRecord, send_multipath(*map(fixture.get_gid, (a, b, c, d))).records)
    assert [(path.slid, path.dlid) for path in paths] == [
        (fixture.get_lid(a), fixture.get_lid(c)),
        (fixture.get_lid(b), fixture.get_lid(d)),
    ]
    assert send_multipath(*map(fixture.get_gid, (a, b, c)), 5).status == SaStatus.INVALID_GID


def test_member_has_path_to_its_group():
    fixture = create_sa_fixture()
    host = fixture.ca_ports[1]
    query = build_path_query(fixture.get_gid(host), BROADCAST)
    assert fixture.send_query(host, query).status == SaStatus.NO_RECORDS
    fixture.join_group(host, BROADCAST)
    path = fixture.query_record(host, query, PathRecord)
    assert (path.dlid, path.mtu, path.rate, path.pkey) == (0xC000, 4, 3, 0xFFFF)


def test_removed_ca_has_no_path():
    fixture = create_sa_fixture()
    source, destination = fixture.ca_ports[1:3]
    assert query_path(fixture, source, destination).dlid
    fixture.disconnect_port(destination)
    assert query_path(fixture, source, destination) == SaStatus.NO_RECORDS


def test_all_pairs_query_on_large_fabric_is_rejected_immediately():
    fixture = create_sa_fixture("fattree3 16")
    assert (
        fixture.send_query(fixture.ca_ports[1], SaQuery(Method.GET_TABLE, SaAttribute.PATH)).status
        == SaStatus.NO_RESOURCES
    )
    assert "1,806,336" in fixture.get_log_lines(error_codes.LIMIT_EXCEEDED)[0]
