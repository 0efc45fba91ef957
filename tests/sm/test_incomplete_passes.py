"""Routing failures, engine fallback and lost Sets: the SA's responses, and the resulting device state."""

import asyncio
from dataclasses import replace

import numpy as np
import pytest

from ibweave.config.configuration import Configuration
from ibweave.ipoib.sa_client import SaQuery
from ibweave.routing import engine_chain
from ibweave.routing.engines import auto, updn
from ibweave.sm import error_codes, route_worker
from ibweave.sm.configure.lft import LftProgrammer
from ibweave.sm.master_loop import MasterLoop
from ibweave.wire.mad import Method
from ibweave.wire.sa import GuidInfoRecord, PathRecord, SaAttribute
from ibweave.wire.smp import NO_ROUTE, SmpAttribute
from tests.sa.test_subnet import build_tenant_config, create_hosts
from tests.support.subnet import Subnet, simulated


def get_alarm_codes(subnet):
    return {entry.code for entry in subnet.master.event_log.get_active_alarms()}


def get_engine(subnet):
    return subnet.master.status_publisher.current.snapshot.routes.engine


async def start_miswired_subnet(**options):
    """A fat tree with three leaf-to-leaf cables. ftree accepts it with two."""
    subnet = Subnet("fattree2 6")
    for local, remote in (("leaf0:4", "leaf1:5"), ("leaf2:5", "leaf3:6"), ("leaf4:6", "leaf5:4")):
        subnet.sim.cut(local)
        subnet.sim.cut(remote)
        subnet.sim.connect_link(local, remote)
    await asyncio.sleep(5)  # link training
    subnet.start_sm(**options)
    await subnet.wait_until_idle()
    return subnet


async def has_path(source, destination):
    """Return whether a path exists in any partition."""
    query = SaQuery.from_fields(Method.GET, SaAttribute.PATH, PathRecord, sgid=source.gid, dgid=destination.gid)
    return (await source.client.send_query(query)).status == 0


@pytest.mark.parametrize("cause", ["routing fails", "routing raises", "switches change", "table write fails"])
@simulated
async def test_the_sa_enforces_new_pkeys_although_the_pass_is_incomplete(cause, monkeypatch):
    async def fail_to_write(*_):
        return False

    subnet = await start_miswired_subnet()
    _, first, partner, non_member, *_ = hosts = create_hosts(subnet)
    assert await has_path(first, non_member)
    config = build_tenant_config({0x8010: [first, partner], 0x8020: [non_member]})
    if cause == "routing fails":
        config = replace(config, options=Configuration.from_options(routing_engine=("ftree", "no_fallback")).options)
    elif cause == "routing raises":
        monkeypatch.setattr(route_worker, "plan_routes", lambda *_: 1 / 0)
    elif cause == "switches change":
        route = MasterLoop._route_and_configure_ports

        async def route_during_recabling(master, *arguments):
            routes = await route(master, *arguments)
            master._context.fabric_state.topology_revision += 1
            return routes

        monkeypatch.setattr(MasterLoop, "_route_and_configure_ports", route_during_recabling)
        monkeypatch.setattr(MasterLoop, "_have_isls_changed", lambda *_: True)
    else:
        monkeypatch.setattr(LftProgrammer, "_write_routes", fail_to_write)
    subnet.master.service.set_config(config)
    await asyncio.sleep(1)

    assert bool(subnet.master.internal_errors) == (cause == "routing raises")
    assert (error_codes.ROUTING_FAILED in get_alarm_codes(subnet)) == (cause == "routing fails")
    assert not await has_path(first, non_member)
    assert await has_path(first, partner)
    snapshot = subnet.master.status_publisher.current.snapshot
    published = {int(snapshot.fabric.port_guid[port]): snapshot.pkeys[port] for port in snapshot.fabric.get_ca_ports()}
    assert all(set(published[host.guid]) - {0} == set(subnet.sim.get_pkeys(host.port)) - {0} for host in hosts)


@simulated
async def test_the_sa_denies_paths_to_a_host_that_missed_a_partition_change_during_a_routing_failure():
    subnet = await start_miswired_subnet()
    _, first, partner, *_ = create_hosts(subnet)
    options = Configuration.from_options(routing_engine=("ftree", "no_fallback")).options
    subnet.master.service.set_config(replace(build_tenant_config({0x8010: [first, partner]}), options=options))
    await subnet.wait_until_idle(1)
    assert await has_path(first, partner)
    subnet.sim.cut(partner.port)
    await subnet.wait_until_idle(1)
    subnet.master.service.set_config(replace(build_tenant_config({0x8010: [first]}), options=options))
    await subnet.wait_until_idle(1)
    assert not await has_path(first, partner)


@pytest.mark.parametrize("engines", [(), ("ftree", "no_fallback")])
@pytest.mark.parametrize("failure", ["unverifiable", "exception"])
@simulated
async def test_a_failed_incremental_repair_is_logged_and_followed_by_a_full_reroute(engines, failure, monkeypatch):
    def repair_incorrectly(_fabric, graph, destinations, previous):
        if failure == "exception":
            raise IndexError
        return replace(previous, graph=graph, destinations=destinations, lfts=np.full_like(previous.lfts, NO_ROUTE))

    subnet = await Subnet.bring_up("fattree2 4", routing_engine=engines)
    engine = get_engine(subnet)
    monkeypatch.setattr(engine_chain, "repair_routes", repair_incorrectly)
    subnet.sim.cut("leaf1:3")
    await asyncio.sleep(1)
    assert not subnet.check_invariants()
    assert get_engine(subnet) == engine
    assert error_codes.ROUTING_FAILED not in get_alarm_codes(subnet)
    assert len(subnet.master.internal_errors) == 1


@pytest.mark.parametrize("engines", [(), ("auto",)])
@simulated
async def test_imported_lfts_that_fail_verification_are_replaced(engines, monkeypatch):
    import_lfts = auto.import_lfts

    def import_incorrectly(*arguments):
        routes = import_lfts(*arguments)
        return replace(routes, lfts=np.full_like(routes.lfts, NO_ROUTE))

    subnet = await Subnet.bring_up("fattree2 4")
    await subnet.master.stop()
    monkeypatch.setattr(auto, "import_lfts", import_incorrectly)
    successor = subnet.start_sm("host7", routing_engine=engines)
    await subnet.wait_until_idle(5)
    assert successor.status_publisher.current.unresolved_faults == ()
    assert not successor.find_log_lines(str(error_codes.ROUTING_FAILED))
    assert not subnet.check_invariants()


@pytest.mark.parametrize("engines", [("ftree",), ("ftree", "no_fallback")])
@simulated
async def test_engine_exception_is_logged_as_internal_error(engines, monkeypatch):
    monkeypatch.setattr(updn, "route_fat_tree", lambda request, name: [][0])
    subnet = Subnet("fattree2 4")
    sm = subnet.start_sm("host0", routing_engine=engines)
    await asyncio.sleep(1)
    assert len(sm.find_log_lines("IW100")) == 1
    assert [type(error) for error in sm.internal_errors] == [IndexError]


@simulated
async def test_removing_a_miswired_cable_restores_the_configured_engine():
    subnet = await start_miswired_subnet(routing_engine=("ftree",))
    assert get_engine(subnet) == "auto"
    subnet.sim.cut("leaf1:5")
    await subnet.wait_until_idle(1)
    assert get_engine(subnet) == "ftree"
    assert error_codes.ROUTING_NOTICE not in get_alarm_codes(subnet)
    assert not subnet.check_invariants()


@simulated
async def test_rejecting_engine_is_retried_once_and_only_after_repair_is_written(monkeypatch):
    route_fat_tree, repair_counts = updn.route_fat_tree, []

    def record_attempt(request, name):
        repair_counts.append(subnet.master.status_publisher.current.repair_count)
        return route_fat_tree(request, name)

    subnet = await start_miswired_subnet(routing_engine=("ftree",))
    monkeypatch.setattr(updn, "route_fat_tree", record_attempt)
    subnet.sim.cut("leaf3:4")
    await subnet.wait_until_idle(30)
    assert repair_counts == [1]
    subnet.sim.cut("host3")  # its leaf has other hosts, so the topology is the same
    await subnet.wait_until_idle(30)
    assert repair_counts == [1]
    assert get_engine(subnet) == "auto"
    assert not subnet.check_invariants()


async def set_alias(subnet, host, guid):
    header = GuidInfoRecord.pack(lid=subnet.get_lid(host.port))[:16]
    response = await host.client.send_query(
        SaQuery(Method.SET, SaAttribute.GUID_INFO, 3 | 1 << 5, header + guid.to_bytes(8))
    )
    assert response.status == 0


def read_alias(subnet, host):
    return int.from_bytes(subnet.sim.hardware.tables.guids.get(host.port, {}).get(0, b"")[8:16])


async def start_subnet_with_lost_alias_set():
    subnet = await Subnet.bring_up("fattree2 4")
    host = create_hosts(subnet)[5]
    subnet.sim.drop_attribute("host5", SmpAttribute.GUID_INFO)
    await set_alias(subnet, host, 0xA11A5)
    await subnet.wait_until_idle(10)
    assert read_alias(subnet, host) == 0
    return subnet, host


@pytest.mark.parametrize("final_guid", [0xA11A5, 0xB22B5])
@simulated
async def test_a_lost_guid_info_set_is_retried_with_the_latest_aliases(final_guid):
    subnet, host = await start_subnet_with_lost_alias_set()
    await set_alias(subnet, host, final_guid)
    await subnet.wait_until_idle(10)
    codes = get_alarm_codes(subnet)
    subnet.sim.clear_faults("host5")
    await subnet.wait_until_idle(70)
    assert read_alias(subnet, host) == final_guid
    assert codes == {error_codes.ALIASES_NOT_WRITTEN}
    assert not get_alarm_codes(subnet)


@simulated
async def test_a_pending_guid_info_set_survives_an_internal_error(monkeypatch):
    subnet, host = await start_subnet_with_lost_alias_set()
    with monkeypatch.context() as patch:
        patch.setattr(route_worker, "plan_routes", lambda *_: 1 / 0)
        subnet.sim.cut("leaf1:3")
        await asyncio.sleep(0.1)
    assert subnet.master.internal_errors
    subnet.master.internal_errors.clear()
    await subnet.wait_until_idle(10)
    subnet.sim.clear_faults("host5")
    await subnet.wait_until_idle(70)
    assert read_alias(subnet, host) == 0xA11A5


@pytest.mark.parametrize("down_s", [0, 100])
@simulated
async def test_a_retry_does_not_restore_an_alias_that_a_port_reset_removed(down_s):
    subnet, host = await start_subnet_with_lost_alias_set()
    subnet.sim.cut(host.port)
    await asyncio.sleep(down_s)
    assert (error_codes.ALIASES_NOT_WRITTEN in get_alarm_codes(subnet)) == (down_s == 0)
    subnet.sim.clear_faults("host5")
    subnet.sim.connect_link(host.port)
    await subnet.wait_until_idle(70)
    assert read_alias(subnet, host) == 0
    assert not get_alarm_codes(subnet)
