import pytest

from ibweave.ipoib.sa_client import SaQuery, build_join_query, build_path_query
from ibweave.sa.records import service_record
from ibweave.wire import sa
from ibweave.wire.mad import Method
from ibweave.wire.sa import GuidInfoRecord, PathRecord, SaAttribute, SaStatus, ServiceRecord, build_component_mask
from ibweave.wire.smp import LINK_LOCAL_PREFIX, Capability, NodeInfo, PortInfo, SMInfo
from tests.sa.sa_fixture import BROADCAST, build_star, create_sa_fixture
from tests.sa.test_paths import TENANTS, set_lmc

SECRET_SA_KEY = 0x5EC2E7


def build_service_query(fixture, ca_port, method=Method.SET, **values):
    return SaQuery.from_fields(
        method, SaAttribute.SERVICE, ServiceRecord, **{"service_id": 1, "gid": fixture.get_gid(ca_port)} | values
    )


def build_alias_query(fixture, ca_port, slot, guid=0, method=Method.SET):
    record = bytearray(GuidInfoRecord.pack(lid=fixture.get_lid(ca_port), block=slot // 8))
    GuidInfoRecord.guids.parts[slot % 8].put(record, guid)
    return SaQuery(method, SaAttribute.GUID_INFO, 3 | 1 << 4 + slot % 8, bytes(record))


def set_alias(fixture, ca_port, slot, guid=0):
    """Set an alias GUID, and return the GUID that the response shows in `slot`."""
    return GuidInfoRecord.guids.parts[slot % 8].get(
        fixture.query_record(ca_port, build_alias_query(fixture, ca_port, slot, guid), GuidInfoRecord).data
    )


@pytest.mark.parametrize(
    ("attribute", "layout"),
    [
        (SaAttribute.NODE, sa.NodeRecord),
        (SaAttribute.PORT_INFO, sa.PortInfoRecord),
        (SaAttribute.GUID_INFO, GuidInfoRecord),
        (SaAttribute.PKEY_TABLE, sa.PKeyTableRecord),
        (SaAttribute.SL_TO_VL, sa.SlToVlRecord),
        (SaAttribute.VL_ARBITRATION, sa.VlArbitrationRecord),
    ],
)
def test_records_list_only_ports_with_shared_pkey(attribute, layout):
    fixture = create_sa_fixture(partitions=TENANTS)
    sm_port, red_server, red, other_red, *_ = fixture.ca_ports
    visible_lids = {record.lid for record in fixture.query_table(red, attribute, layout, sa_key=1)}
    assert visible_lids == set(map(fixture.get_lid, (sm_port, red_server, red)))
    assert fixture.query_table(red, attribute, layout, sa_key=1, lid=fixture.get_lid(other_red)) == []


def test_get_requires_exactly_one_match_and_accepts_any_lid_of_port():
    fixture = create_sa_fixture(set_lmc(build_star(), 2), lmc=2)
    ca_port = fixture.ca_ports[1]
    by_lid = SaQuery.from_fields(Method.GET, SaAttribute.NODE, sa.NodeRecord, lid=fixture.get_lid(ca_port) + 3)
    node = fixture.query_record(ca_port, by_lid, sa.NodeRecord)
    assert (node.lid, NodeInfo(node.data[4:]).port_guid) == (
        fixture.get_lid(ca_port),
        fixture.fabric.port_guid[ca_port],
    )
    by_name = SaQuery.from_fields(Method.GET, SaAttribute.NODE, sa.NodeRecord, description=node.description)
    assert fixture.query_record(ca_port, by_name, sa.NodeRecord).data == node.data
    assert fixture.send_query(ca_port, by_lid._replace(mask=0)).status == SaStatus.TOO_MANY_RECORDS
    assert fixture.send_query(ca_port, by_lid._replace(record=bytes(112))).status == SaStatus.NO_RECORDS


def test_port_info_records_match_by_capability_bits():
    fabric = build_star()
    sm_port = fabric.get_ca_ports()[0]
    row = fabric.port_info[sm_port : sm_port + 1]
    PortInfo.capability_mask.set_column(row, PortInfo.capability_mask.get_column(row) | Capability.IS_SM)
    fixture = create_sa_fixture(fabric)
    record = bytes(4) + PortInfo.pack(capability_mask=Capability.IS_SM)
    query = SaQuery(Method.GET_TABLE, SaAttribute.PORT_INFO, 1 << 7, record)
    assert fixture.send_query(fixture.ca_ports[1], query).records == []
    (port_record,) = fixture.send_query(fixture.ca_ports[1], query._replace(modifier=1 << 31)).records
    assert sa.PortInfoRecord(port_record).lid == fixture.get_lid(sm_port)


@pytest.mark.parametrize(
    ("configured_key", "request_key", "expected_m_key"),
    [(1, 0, 0), (1, 1, 0), (SECRET_SA_KEY, 0, 0), (SECRET_SA_KEY, SECRET_SA_KEY, 77)],
)
def test_m_keys_require_secret_sa_key(configured_key, request_key, expected_m_key):
    fabric = build_star()
    PortInfo.m_key.set_column(fabric.port_info, 77)
    fixture = create_sa_fixture(fabric, sa_key=configured_key)
    ca_port = fixture.ca_ports[1]
    records = fixture.query_table(ca_port, SaAttribute.PORT_INFO, sa.PortInfoRecord, request_key)
    assert {PortInfo(record.data[4:]).m_key for record in records} == {expected_m_key}
    by_m_key = SaQuery(
        Method.GET_TABLE, SaAttribute.PORT_INFO, 1 << 3, bytes(4) + PortInfo.pack(m_key=77), sa_key=request_key
    )
    assert bool(fixture.send_query(ca_port, by_m_key).records) == bool(expected_m_key)
    (sm_record,) = fixture.query_table(ca_port, SaAttribute.SM_INFO, sa.SMInfoRecord, request_key)
    assert SMInfo(sm_record.data[4:]).sm_key == 0


def test_lft_and_mft_records_match_snapshot():
    fixture = create_sa_fixture("fattree2 12")
    fabric = fixture.fabric
    snapshot = fixture.snapshot
    ca_port = fixture.ca_ports[1]
    switch = fabric.first_port[fabric.switches[3]]
    snapshot.mft_masks.flags.writeable = True
    snapshot.mft_masks[5, 3, 0] = 0x1234
    lft_records = fixture.query_table(ca_port, SaAttribute.LINEAR_FORWARDING, sa.LftRecord, lid=fixture.get_lid(switch))
    assert b"".join(record.data[8:] for record in lft_records) == snapshot.routes.lfts[:128, 3].tobytes()
    (mft_record,) = fixture.query_table(
        ca_port, SaAttribute.MULTICAST_FORWARDING, sa.MftRecord, lid=fixture.get_lid(switch)
    )
    assert mft_record.data[8:] == bytes(10) + b"\x12\x34" + bytes(52)


def test_service_expires_with_its_lease():
    fixture = create_sa_fixture()
    ca_port, requester = fixture.ca_ports[1:3]
    fixture.send_query(ca_port, build_service_query(fixture, ca_port, lease_s=10, key=5))
    fixture.send_query(ca_port, build_service_query(fixture, ca_port, service_id=2))
    fixture.now = 8
    assert [
        record.key
        for key in (0, 1)
        for record in fixture.query_table(requester, SaAttribute.SERVICE, ServiceRecord, key)
    ] == [
        0,
        0,
        5,
        0,
    ]
    fixture.send_query(ca_port, build_service_query(fixture, ca_port, lease_s=10))
    fixture.now = 17
    assert len(fixture.server.get_services()) == 2
    fixture.now = 18
    assert [record.service_id for record in fixture.query_table(requester, SaAttribute.SERVICE, ServiceRecord)] == [2]


def test_service_access_is_limited_to_its_port_and_partition():
    fixture = create_sa_fixture(partitions=TENANTS)
    _, server, red, _, blue, _ = fixture.ca_ports
    assert fixture.send_query(server, build_service_query(fixture, server, pkey=0x8010)).status == 0
    for method, outsider_status in ((Method.SET, SaStatus.INVALID_REQUEST), (Method.DELETE, SaStatus.NO_RECORDS)):
        assert (
            fixture.send_query(red, build_service_query(fixture, server, method, pkey=0x0010)).status == SaStatus.DENIED
        )
        assert (
            fixture.send_query(blue, build_service_query(fixture, server, method, pkey=0x8010)).status
            == outsider_status
        )
    assert [len(fixture.query_table(ca_port, SaAttribute.SERVICE, ServiceRecord)) for ca_port in (red, blue)] == [1, 0]
    deletion = build_service_query(fixture, server, Method.DELETE, pkey=0x8010)
    assert [fixture.send_query(server, deletion).status for _ in "12"] == [0, SaStatus.NO_RECORDS]


def test_service_limit_excludes_expired_leases(monkeypatch):
    monkeypatch.setattr(service_record, "MAX_SERVICES_PER_PORT", 2)
    fixture = create_sa_fixture()
    ca_port = fixture.ca_ports[1]
    statuses = [
        fixture.send_query(ca_port, build_service_query(fixture, ca_port, service_id=n, lease_s=5)).status
        for n in (1, 2, 2, 3)
    ]
    assert statuses == [0, 0, 0, SaStatus.NO_RESOURCES]
    fixture.now = 5
    assert fixture.send_query(ca_port, build_service_query(fixture, ca_port, service_id=3)).status == 0


def test_alias_guid_works_in_paths_and_joins_until_port_reset():
    fixture = create_sa_fixture()
    ca_port, other = fixture.ca_ports[1:3]
    guid = set_alias(fixture, ca_port, 9)
    assert guid == set_alias(fixture, ca_port, 9) != 0
    assert fixture.server.take_pending_changes().aliases == {(ca_port, 1): bytes(8) + guid.to_bytes(8) + bytes(48)}
    gid = LINK_LOCAL_PREFIX << 64 | guid
    path = fixture.query_record(other, build_path_query(fixture.get_gid(other), gid), PathRecord)
    assert (path.dgid, path.dlid) == (gid, fixture.get_lid(ca_port))
    assert fixture.send_query(ca_port, build_join_query(BROADCAST, gid, 0xFFFF)).status == 0
    by_guid = build_alias_query(fixture, ca_port, 9, guid, Method.GET)._replace(
        mask=build_component_mask(GuidInfoRecord, GuidInfoRecord.guids.parts[1])
    )
    assert fixture.query_record(other, by_guid, GuidInfoRecord).lid == fixture.get_lid(ca_port)

    fixture.server.handle_port_reset(fixture.fabric.get_ca_ports()[1:2])
    assert fixture.send_query(other, build_path_query(fixture.get_gid(other), gid)).status == SaStatus.NO_RECORDS
    assert fixture.get_members()[BROADCAST] == []
    assert set_alias(fixture, ca_port, 9) == guid


def test_alias_guid_cannot_duplicate_guid_of_another_port():
    fixture = create_sa_fixture()
    ca_port, other, absent = fixture.ca_ports[1:4]
    assert set_alias(fixture, other, 1, 0xAB) == 0xAB
    assert (
        set_alias(fixture, ca_port, 1, 0xAB)
        == set_alias(fixture, ca_port, 1, int(fixture.fabric.port_guid[other]))
        == 0
    )
    assert (
        fixture.send_query(ca_port, build_alias_query(fixture, other, 1, method=Method.DELETE)).status
        == SaStatus.DENIED
    )
    assert fixture.send_query(ca_port, build_alias_query(fixture, ca_port, 0, 5)).status == SaStatus.INVALID_REQUEST

    original_fabric = fixture.fabric.copy()
    fixture.disconnect_port(absent)
    assert set_alias(fixture, ca_port, 2, int(original_fabric.port_guid[absent]))
    fixture.fabric = original_fabric
    fixture.publish_snapshot()
    assert fixture.query_record(
        other, build_path_query(fixture.get_gid(other), fixture.get_gid(absent)), PathRecord
    ).dlid == fixture.get_lid(absent)
    assert fixture.server.take_pending_changes().aliases[ca_port, 0][8:] == bytes(56)


def test_service_is_hidden_after_its_port_leaves_partition():
    fixture = create_sa_fixture(partitions=TENANTS.replace("ALL=limited", "ALL=full"))
    client, server = fixture.ca_ports[1:3]
    assert fixture.send_query(server, build_service_query(fixture, server, pkey=0x10)).status == 0
    assert len(fixture.query_table(client, SaAttribute.SERVICE, ServiceRecord)) == 1
    fixture.load_partitions(TENANTS.replace("ALL=limited", "ALL=full").replace("{2}=limited, ", ""))
    assert fixture.query_table(client, SaAttribute.SERVICE, ServiceRecord) == []
