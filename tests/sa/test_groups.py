from collections import defaultdict

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ibweave.config.partitions import StaticGroup
from ibweave.ipoib.sa_client import SaQuery, build_join_query, build_leave_query
from ibweave.sa import error_codes
from ibweave.sa.records import mcmember_record
from ibweave.wire.mad import Method
from ibweave.wire.sa import JoinState, MCMemberRecord, SaAttribute, SaStatus
from ibweave.wire.smp import SwitchInfo
from tests.sa.sa_fixture import BROADCAST, GROUP, GROUP_TEMPLATE, build_star, create_sa_fixture
from tests.sa.test_paths import TENANTS

RED_BROADCAST = StaticGroup.create_broadcast(0x10).mgid


def build_solicited_node_mgid(number):
    return 0xFF12_601B_FFFF_0000_0000_0001_FF00_0000 | number


def set_mft_cap(fabric, size):
    SwitchInfo.multicast_cap.set_column(fabric.switch_info, size)
    return fabric


def get_mlids(fixture):
    return {group.record.mgid: group.record.mlid for group in fixture.server.get_groups()}


def test_ipoib_joins_broadcast_group_with_linux_component_masks():
    fixture = create_sa_fixture()
    ca_port = fixture.ca_ports[1]
    first = build_join_query(BROADCAST, fixture.get_gid(ca_port), 0xFFFF)
    group = fixture.query_record(ca_port, first, MCMemberRecord)
    assert (group.q_key, group.mlid, group.mtu, group.rate, group.scope) == (0xB1B, 0xC000, 4, 3, 2)
    assert fixture.query_record(ca_port, first, MCMemberRecord).data == group.data
    second = build_join_query(BROADCAST ^ 0xFFFFFFFE, fixture.get_gid(ca_port), 0xFFFF, template=group)
    assert fixture.query_record(ca_port, second, MCMemberRecord).mlid == 0xC001
    assert (first.mask, second.mask, build_leave_query(BROADCAST, 0).mask) == (0x10083, 0x173F7, 0x10003)
    assert {
        mlid: members.receivers.tolist() for mlid, members in fixture.server.take_pending_changes().groups.items()
    } == {
        0xC000: [ca_port],
        0xC001: [ca_port],
    }
    assert fixture.server.take_pending_changes().groups == {}
    assert fixture.get_log_lines() == []


def test_rejected_join_logs_port_and_cause():
    fixture = create_sa_fixture(build_star(h2="1xSDR"), TENANTS)
    slow, blue = fixture.ca_ports[2], fixture.ca_ports[4]
    assert (
        fixture.join_group(slow, BROADCAST)
        == fixture.join_group(blue, RED_BROADCAST, pkey=0x8010)
        == SaStatus.INVALID_REQUEST
    )
    rate_line, partition_line = fixture.get_log_lines(error_codes.BROADCAST_JOIN_REJECTED)
    assert rate_line.startswith('"h2"') and '<-> "leaf"' in rate_line
    assert all(value in rate_line for value in ("ff12:401b:ffff::ffff:ffff", "2.5 Gb/s", "10 Gb/s"))
    assert "partition 0x0010" in partition_line


@pytest.mark.parametrize("validation", [True, False])
def test_join_parameters_must_match_group_unless_validation_is_disabled(validation):
    fixture = create_sa_fixture(mcgroup_join_validation=validation)
    ca_port = fixture.ca_ports[1]
    query = build_join_query(
        BROADCAST, fixture.get_gid(ca_port), 0xFFFF, template=MCMemberRecord(GROUP_TEMPLATE.replace(q_key=5))
    )
    assert fixture.send_query(ca_port, query).status == (SaStatus.INVALID_REQUEST if validation else 0)
    lines = fixture.get_log_lines(error_codes.BROADCAST_JOIN_REJECTED)
    assert len(lines) == len(fixture.get_log_lines()) == (1 if validation else 0)
    assert all("Q_Key 0x5" in line and "0xb1b" in line for line in lines)


@given(st.lists(st.tuples(st.booleans(), st.integers(0, 3), st.integers(0, 2), st.integers(1, 15)), max_size=60))
def test_pending_changes_track_random_joins_and_leaves(steps):
    fixture = create_sa_fixture(build_star(4))
    mgids = [GROUP, build_solicited_node_mgid(1), build_solicited_node_mgid(2)]
    expected = defaultdict(dict)
    tables = {}
    for joining, ca_port, group, state in steps:
        ca_port = fixture.ca_ports[ca_port]
        mgid = mgids[group]
        members = expected[mgid]
        current_state = expected[mgid].get(ca_port, 0)
        if joining:
            accepted = bool(members or state & 9)
            status = fixture.join_group(ca_port, mgid, state)
        else:
            accepted = not state & ~current_state
            status = fixture.send_query(ca_port, build_leave_query(mgid, fixture.get_gid(ca_port), state)).status
        assert accepted == (status == 0)
        if accepted:
            members[ca_port] = current_state | state if joining else current_state & ~state
        if not any(state & 9 for state in members.values()):
            members.clear()

        tables |= fixture.server.take_pending_changes().groups
        receivers, all_members = set(), set()
        for mgid, mlid in get_mlids(fixture).items():
            receivers |= {(mlid, port) for port, state in expected[mgid].items() if state & 3}
            all_members |= {(mlid, port) for port, state in expected[mgid].items() if state}
        assert get_mlids(fixture).keys() == {BROADCAST} | {mgid for mgid in mgids if expected[mgid]}
        assert {(mlid, port) for mlid, members in tables.items() for port in members.receivers} == receivers
        assert {(mlid, port) for mlid, members in tables.items() for port in members.senders} == all_members - receivers


def test_ten_thousand_solicited_node_groups_share_mlids_in_small_mft():
    fixture = create_sa_fixture(set_mft_cap(build_star(), 1024))
    for ca_port in fixture.ca_ports[1:5]:
        queries = (
            build_join_query(
                build_solicited_node_mgid(ca_port << 12 | n), fixture.get_gid(ca_port), 0xFFFF, template=GROUP_TEMPLATE
            )
            for n in range(2500)
        )
        fixture.exchange_packets([fixture.build_packet(ca_port, query) for query in queries])
    assert (len(get_mlids(fixture)), len(set(get_mlids(fixture).values()))) == (10_001, 17)
    for ca_port in fixture.ca_ports[1:5]:
        fixture.disconnect_port(ca_port)
    assert fixture.join_group(fixture.ca_ports[5], GROUP) == 0
    assert get_mlids(fixture) == {BROADCAST: 0xC000, GROUP: 0xC001}


def test_one_port_cannot_exhaust_smallest_mft():
    fixture = create_sa_fixture(set_mft_cap(build_star(), 8))
    heavy_user, second, third = fixture.ca_ports[1:4]
    assert [fixture.join_group(heavy_user, GROUP + n) for n in range(5)] == [0] * 4 + [SaStatus.NO_RESOURCES]
    assert [fixture.join_group(second, GROUP + 10 + n) for n in range(4)] == [0] * 3 + [SaStatus.NO_RESOURCES]
    assert max(get_mlids(fixture).values()) == 0xC007
    assert "8 MLIDs" in fixture.get_log_lines(error_codes.JOIN_REJECTED)[0]
    fixture.send_query(heavy_user, build_leave_query(GROUP, fixture.get_gid(heavy_user)))
    assert fixture.join_group(third, GROUP + 20) == 0


def test_switch_with_undersized_mft_is_logged():
    fixture = create_sa_fixture()
    for number in range(4):
        fixture.join_group(fixture.ca_ports[1], GROUP + number)
    set_mft_cap(fixture.fabric, 2)
    fixture.disconnect_port(fixture.ca_ports[5])
    (line,) = fixture.get_log_lines(error_codes.MFT_TOO_SMALL)
    assert line.startswith('"leaf"') and "5 MLIDs" in line


def test_memberships_count_against_requester_limit(monkeypatch):
    monkeypatch.setattr(mcmember_record, "MAX_MEMBERSHIPS_PER_PORT", 2)
    fixture = create_sa_fixture()
    proxy, member = fixture.ca_ports[1:3]
    assert [fixture.join_group(proxy, GROUP + n, member=member) for n in range(3)] == [0, 0, SaStatus.NO_RESOURCES]
    assert fixture.join_group(member, BROADCAST) == 0


def test_reserved_mlids_go_only_to_configured_groups():
    fixture = create_sa_fixture()
    fixture.server.publish_snapshot(None)
    fixture.server.reserve_mlids(frozenset(range(0xC000, 0xC005)))
    fixture.load_partitions(TENANTS)
    fixture.join_group(fixture.ca_ports[1], GROUP)
    fixture.server.reserve_mlids(frozenset())
    fixture.join_group(fixture.ca_ports[1], GROUP + 1)
    assert list(get_mlids(fixture).values()) == [0xC000, 0xC001, 0xC002, 0xC005, 0xC003]


def test_only_proxy_join_can_be_removed_by_another_port():
    fixture = create_sa_fixture()
    owner, other, third = fixture.ca_ports[1:4]
    leave = build_leave_query(BROADCAST, fixture.get_gid(owner))
    assert fixture.join_group(other, BROADCAST, member=owner) == fixture.send_query(third, leave).status == 0
    assert fixture.join_group(other, BROADCAST, member=owner) == fixture.join_group(owner, BROADCAST) == 0
    assert (
        fixture.join_group(other, BROADCAST, member=owner)
        == fixture.send_query(other, leave).status
        == SaStatus.INVALID_REQUEST
    )
    assert fixture.get_members()[BROADCAST] == [owner]
    assert '"h1"' in fixture.get_log_lines(error_codes.NOT_PERMITTED)[0]


def test_port_cannot_join_or_list_groups_of_another_partition():
    fixture = create_sa_fixture(partitions=TENANTS)
    sm_port = fixture.ca_ports[0]
    red = fixture.ca_ports[1]
    blue = fixture.ca_ports[4]
    assert fixture.join_group(blue, RED_BROADCAST, pkey=0x8010, member=red) == SaStatus.INVALID_REQUEST
    assert fixture.join_group(sm_port, RED_BROADCAST, pkey=0x8010, member=red) == SaStatus.INVALID_REQUEST
    assert fixture.join_group(blue, RED_BROADCAST ^ 0xFFFFFFFE, pkey=0x8020) == SaStatus.INVALID_REQUEST
    assert {group.pkey for group in fixture.query_table(blue, SaAttribute.MEMBER, MCMemberRecord)} == {0xFFFF, 0x8020}


def test_members_are_listed_only_to_trusted_clients_in_shared_partition():
    fixture = create_sa_fixture(partitions=TENANTS)
    sm_port = fixture.ca_ports[0]
    red = fixture.ca_ports[1]
    blue = fixture.ca_ports[4]
    assert fixture.join_group(red, BROADCAST) == fixture.join_group(blue, BROADCAST) == 0

    def get_port_gids(requester, sa_key):
        return [
            record.port_gid
            for record in fixture.query_table(requester, SaAttribute.MEMBER, MCMemberRecord, sa_key, mgid=BROADCAST)
        ]

    assert (get_port_gids(sm_port, 0), get_port_gids(red, 1)) == ([0], [fixture.get_gid(red)])
    assert get_port_gids(sm_port, 1) == [fixture.get_gid(red), fixture.get_gid(blue)]


def test_reload_removes_members_that_left_partition():
    fixture = create_sa_fixture(partitions=TENANTS)
    remaining, removed = fixture.ca_ports[1:3]
    for ca_port in (remaining, removed):
        assert fixture.join_group(ca_port, RED_BROADCAST, pkey=0x8010) == 0
    fixture.server.take_pending_changes()
    wake_count = fixture.wake_count
    fixture.load_partitions(TENANTS.replace("{2}=limited, ", ""))
    assert fixture.wake_count == wake_count + 1
    assert fixture.server.take_pending_changes().groups[0xC001].receivers.tolist() == [remaining]
    fixture.load_partitions("Default=0x7fff, ipoib: ALL=full;")
    assert get_mlids(fixture) == {BROADCAST: 0xC000}


def test_reload_changes_group_parameters_only_while_group_is_empty():
    fixture = create_sa_fixture()
    ca_port = fixture.ca_ports[1]
    fixture.load_partitions("Default=0x7fff, ipoib, mtu=5: ALL=full;")
    assert (
        fixture.query_record(ca_port, build_join_query(BROADCAST, fixture.get_gid(ca_port), 0xFFFF), MCMemberRecord).mtu
        == 5
    )
    fixture.load_partitions("Default=0x7fff, ipoib, mtu=3: ALL=full;")
    assert [(group.record.mtu, group.record.mlid) for group in fixture.server.get_groups()] == [(5, 0xC000)]
    assert [entry.code for entry in fixture.event_log.get_active_alarms()] == [error_codes.GROUP_NOT_AS_CONFIGURED]


def test_sa_assigns_mgid_when_requested_mgid_is_zero():
    fixture = create_sa_fixture()
    ca_port = fixture.ca_ports[1]
    first, second = (
        fixture.query_record(
            ca_port, build_join_query(0, fixture.get_gid(ca_port), 0xFFFF, template=GROUP_TEMPLATE), MCMemberRecord
        )
        for _ in "12"
    )
    assert first.mgid != second.mgid
    assert first.mgid >> 80 == second.mgid >> 80 == 0xFF12_A01B_FE80


def test_non_member_leaves_log_one_line():
    fixture = create_sa_fixture()
    for _ in range(20):
        for ca_port in fixture.ca_ports:
            for mgid in (BROADCAST, GROUP + ca_port):
                assert (
                    fixture.send_query(ca_port, build_leave_query(mgid, fixture.get_gid(ca_port))).status
                    == SaStatus.INVALID_REQUEST
                )
    assert len(fixture.get_log_lines()) == len(fixture.get_log_lines(error_codes.NON_MEMBER_LEAVE)) == 1
    assert fixture.get_members() == {BROADCAST: []}


def test_join_of_missing_group_is_logged_only_for_broadcast_group():
    fixture = create_sa_fixture(partitions="Default=0x7fff: ALL=full;")
    ca_port = fixture.ca_ports[1]
    for mgid in (BROADCAST ^ 0xFFFFFFFE, BROADCAST):
        assert (
            fixture.send_query(ca_port, build_join_query(mgid, fixture.get_gid(ca_port), 0xFFFF)).status
            == SaStatus.INSUFFICIENT_COMPONENTS
        )
    (line,) = fixture.get_log_lines()
    assert fixture.get_log_lines(error_codes.BROADCAST_JOIN_REJECTED) == [line]
    assert "`ipoib`" in line


def test_disable_multicast_rejects_joins():
    fixture = create_sa_fixture(disable_multicast=True)
    assert fixture.join_group(fixture.ca_ports[1], GROUP, JoinState.FULL) == SaStatus.INVALID_REQUEST
    assert fixture.send_query(fixture.ca_ports[1], SaQuery(Method.GET_TABLE, SaAttribute.MEMBER)) == (0, [])


def test_reserved_mlids_are_reused_when_mft_is_full():
    fixture = create_sa_fixture(set_mft_cap(build_star(), 8))
    fixture.server.reserve_mlids(frozenset(range(0xC000, 0xC007)))
    assert [
        fixture.join_group(fixture.ca_ports[1], mgid) for mgid in (GROUP, GROUP + 1, build_solicited_node_mgid(1))
    ] == [0] * 3
    assert list(get_mlids(fixture).values()) == [0xC000, 0xC007, 0xC006, 0xC005]


def test_requested_mlid_is_ignored_on_group_creation():
    fixture = create_sa_fixture(set_mft_cap(build_star(), 16000))
    ca_port = fixture.ca_ports[1]
    query = build_join_query(GROUP, fixture.get_gid(ca_port), 0xFFFF, template=GROUP_TEMPLATE)
    query = query._replace(record=MCMemberRecord(query.record).replace(mlid=0xC000 + 15999))
    assert fixture.query_record(ca_port, query, MCMemberRecord).mlid == 0xC001


def test_shared_mlids_count_against_port_quota():
    fixture = create_sa_fixture(set_mft_cap(build_star(), 8), ipoib_mcgroup_creation_validation=False)
    heavy_user, other = fixture.ca_ports[1:3]
    statuses = [fixture.join_group(heavy_user, build_solicited_node_mgid(1) ^ scope << 112) for scope in range(8)]
    assert statuses == [0] * 4 + [SaStatus.NO_RESOURCES] * 4
    assert fixture.join_group(other, GROUP) == 0
