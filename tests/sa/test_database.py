import pytest

from ibweave.ipoib.sa_client import build_join_query
from ibweave.util.errors import FileError
from ibweave.wire.sa import JoinState
from ibweave.wire.smp import LINK_LOCAL_PREFIX, Trap
from tests.sa.sa_fixture import BROADCAST, GROUP, SaFixture, build_star
from tests.sa.test_events import build_subscription, build_trap, collect_reports, in_event_loop
from tests.sa.test_groups import RED_BROADCAST, build_solicited_node_mgid, get_mlids
from tests.sa.test_paths import TENANTS
from tests.sa.test_records import build_service_query, set_alias

NAME_WITH_SPECIAL_BYTES = int.from_bytes(b"it's \\x41\nMC Group 0xc123 \xff".ljust(64, b"\0"))


def create_populated_fixture():
    fixture = SaFixture(build_star(), TENANTS)
    _, first, second, *_ = fixture.ca_ports
    gid = LINK_LOCAL_PREFIX << 64 | set_alias(fixture, first, 2)
    statuses = [
        fixture.send_query(first, build_join_query(BROADCAST, gid, 0xFFFF)).status,
        fixture.join_group(second, RED_BROADCAST, pkey=0x8010),
        fixture.join_group(second, GROUP),
        fixture.join_group(first, GROUP, JoinState.SEND_ONLY),
        *(fixture.join_group(first, build_solicited_node_mgid(number)) for number in range(20)),
        fixture.send_query(
            first, build_service_query(fixture, first, name=NAME_WITH_SPECIAL_BYTES, lease_s=100, data32=7)
        ).status,
        fixture.send_query(second, build_subscription(trap=Trap.PORT_CHANGED), qpn=0x77).status,
    ]
    assert not any(statuses)
    return fixture


def get_database_state(fixture):
    groups = {group.record.data: (group.configured, group.members) for group in fixture.server.get_groups()}
    return groups, [(service.record.data, service.port) for service in fixture.server.get_services()]


@pytest.mark.parametrize("reformat", [str, lambda text: "# saved\n" + text.replace("\n", " \r\n").replace(" q", "\tQ")])
@in_event_loop
async def test_restore_recovers_all_records(reformat):
    before = create_populated_fixture()
    before.now = 60
    after = SaFixture(build_star(), TENANTS)
    after.server.reserve_mlids(frozenset(get_mlids(before).values()))
    assert after.server.restore_dump(reformat(before.server.format_dump()), "opensm-sa.dump")
    assert get_database_state(after) == get_database_state(before)
    assert repr(after.server.take_pending_changes()) == repr(before.server.take_pending_changes())
    after.server.report_trap(build_trap(Trap.PORT_CHANGED, 1), after.ca_ports[0])
    assert [header.qpn for header, _ in await collect_reports(after)] == [0x77]
    after.now = 40
    assert after.server.get_services() == []


@in_event_loop
async def test_current_partitions_override_dump():
    text = create_populated_fixture().server.format_dump()
    fixture = SaFixture(
        build_star(), TENANTS.replace("{2}=limited, ", "").replace("0x7fff, ipoib", "0x7fff, ipoib, mtu=5")
    )
    assert not fixture.server.restore_dump(text, "opensm-sa.dump")
    assert fixture.get_members()[RED_BROADCAST] == fixture.get_members()[BROADCAST] == []
    assert len(set(get_mlids(fixture).values())) == 3 + 1 + 16


@in_event_loop
async def test_malformed_dump_reports_line_number_and_restores_nothing():
    lines = create_populated_fixture().server.format_dump().split("\n")
    fixture = SaFixture(build_star(), TENANTS)
    initial_state = get_database_state(fixture)
    with pytest.raises(FileError, match=r"dump:9: .*incomplete"):
        fixture.server.restore_dump("\n".join([*lines[:8], lines[8][:50]]), "dump")
    with pytest.raises(FileError, match=r"dump:1: .*mcm_port"):
        fixture.server.restore_dump(lines[4], "dump")
    assert get_database_state(fixture) == initial_state
