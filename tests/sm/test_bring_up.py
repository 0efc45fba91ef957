import pytest

from ibweave.fabric.builder import Builder
from ibweave.ipoib.sa_client import SaClient, SaQuery
from ibweave.routing.model.result import RoutingError
from ibweave.sim import checks
from ibweave.sm import route_worker
from ibweave.wire.mad import Method
from ibweave.wire.rates import SPEED_CODES
from ibweave.wire.sa import NodeRecord, SaAttribute
from ibweave.wire.smp import PortState, SmpAttribute, SwitchInfo
from tests.support.subnet import Subnet, simulated

CLEAN_START_LOG = ["Entering DISCOVERING state", "Entering MASTER state", "SUBNET UP"]


@pytest.mark.parametrize(
    "shape", ["pair", "star 3", "fattree2 6 spine_hosts=1", "fattree3 4 cut=0.1", "torus 3 3 2 1", "dragonfly 3 1 1"]
)
@simulated
async def test_bring_up_then_idle_logs_and_sets_nothing(shape):
    subnet = Subnet(shape)
    checks.forbid_loops(subnet.sim)
    sm = subnet.start_sm(perfmgr=False)
    await subnet.wait_until_idle()
    assert not subnet.check_invariants()
    set_count = subnet.count_sets()
    await subnet.wait_until_idle(120)
    assert sm.log == CLEAN_START_LOG
    assert subnet.count_sets() == set_count


@simulated
async def test_subnet_up_is_logged_only_when_invariants_hold():
    subnet = Subnet("fattree2 6")
    sm, violations_by_line = subnet.start_sm(), []
    sm.event_log.logger.addFilter(
        lambda record: violations_by_line.append((record.getMessage(), subnet.check_invariants())) or True
    )
    await subnet.wait_until_idle()
    assert dict(violations_by_line)["SUBNET UP"] == []
    assert dict(violations_by_line)["Entering MASTER state"] != []


@simulated
async def test_routers_dual_port_cas_and_base_and_enhanced_port0():
    builder = Builder()
    builder.add_ca("sm")
    builder.add_ca("dual", ports=2)
    builder.add_router("gateway")
    builder.add_switch("plain", enhanced=False)
    builder.add_switch("managed", enhanced=True)
    for local, remote in [
        ("sm", "plain"),
        ("plain", "managed"),
        ("dual", "plain"),
        ("dual", "managed"),
        ("gateway", "managed"),
    ]:
        builder.add_link(local, remote)
    subnet = await Subnet.bring_up(builder.build())
    assert not subnet.check_invariants()
    assert len({subnet.get_lid(port) for port in ("sm", "dual:1", "dual:2", "gateway", "plain", "managed")} - {0}) == 6
    assert subnet.get_port_info("managed").state == PortState.ACTIVE


@pytest.mark.parametrize("enhanced", [False, True])
@simulated
async def test_sm_on_switch_port0(enhanced):
    builder = Builder()
    builder.add_switch("home", enhanced=enhanced)
    for host, switch in (("a", "home"), ("b", "other")):
        builder.add_link(builder.add_ca(host).description, switch)
    builder.add_link("home", "other")
    subnet = Subnet(builder.build())
    subnet.start_sm("home")
    await subnet.wait_until_idle()
    assert not subnet.check_invariants()
    assert subnet.get_port_info("b").sm_lid == subnet.get_lid("home")


@simulated
async def test_hop_63_is_reached_and_hop_64_is_reported():
    subnet = await Subnet.bring_up("line 62")
    assert subnet.master.log == CLEAN_START_LOG
    assert not subnet.check_invariants()

    subnet = await Subnet.bring_up("line 63")
    (line,) = subnet.master.find_log_lines("IW210")
    assert '"sw62"' in line
    assert not subnet.master.find_log_lines("SUBNET UP")
    assert subnet.get_port_info("host61").state == PortState.ACTIVE


@simulated
async def test_both_link_ends_get_minimum_mtu_and_vl_count():
    builder = Builder()
    builder.add_ca("new", mtu=4096, vls=8)
    builder.add_ca("old", mtu=1024, vls=2)
    builder.add_switch("switch", mtu=4096, vls=8)
    builder.add_link("new", "switch")
    builder.add_link("old", "switch")
    subnet = await Subnet.bring_up(builder.build())
    settings = {
        name: (subnet.get_port_info(name).neighbor_mtu, subnet.get_port_info(name).operational_vls)
        for name in ("new", "switch:1", "old", "switch:2")
    }
    assert settings == {"new": (5, 4), "switch:1": (5, 4), "old": (3, 2), "switch:2": (3, 2)}


@simulated
async def test_hoq_lifetimes_differ_between_isls_and_ca_links():
    subnet = await Subnet.bring_up("fattree2 4")
    assert (subnet.get_port_info("leaf0:1").hoq_life, subnet.get_port_info("leaf0:3").hoq_life) == (16, 18)
    assert (subnet.get_port_info("leaf0:3").vl_stall_count, subnet.get_port_info("host3").subnet_timeout) == (7, 18)
    assert SwitchInfo(subnet.sim.fabric.switch_info[subnet.sim.resolve_node("spine0")]).lifetime == 18
    assert subnet.sim.get_pkeys("host3")[0] == 0xFFFF


@pytest.mark.parametrize(("speed", "gbps"), list(zip(SPEED_CODES, (10, 20, 40, 56, 100, 200, 400, 800), strict=True)))
@simulated
async def test_every_speed_is_recognised(speed, gbps):
    subnet = await Subnet.bring_up(f"star 2 link=4x{speed}")
    fabric = subnet.master.status_publisher.current.snapshot.fabric
    assert set(fabric.get_link_gbps(fabric.get_linked_ports())) == {gbps}
    assert subnet.master.log == CLEAN_START_LOG


@simulated
async def test_bring_up_with_10_percent_mad_loss():
    subnet = Subnet("fattree2 8", seed=3)
    subnet.sim.set_packet_loss(0.1)
    sm = subnet.start_sm()
    await sm.status_publisher.wait_until(lambda: sm.status_publisher.current.unresolved_faults == ())
    assert not subnet.check_invariants()
    assert sm.sm.smp_counters.losses > 100


@simulated
async def test_no_lft_block_is_written_when_routing_fails(monkeypatch):

    def raise_routing_error(*_):
        raise RoutingError("a credit loop through these cables")

    monkeypatch.setattr(route_worker, "plan_routes", raise_routing_error)
    subnet = await Subnet.bring_up("fattree2 4")
    assert subnet.sim.census[Method.SET, SmpAttribute.LINEAR_FORWARDING] == 0
    assert subnet.get_port_info("host1").state < PortState.ACTIVE
    assert subnet.master.find_log_lines("a credit loop through these cables")
    assert not subnet.master.find_log_lines("SUBNET UP")


@simulated
async def test_routing_exception_is_logged_and_sa_keeps_serving(monkeypatch):

    subnet = await Subnet.bring_up("fattree2 4")
    with monkeypatch.context() as patch:
        patch.setattr(route_worker, "plan_routes", lambda *_: 1 / 0)
        subnet.sim.cut("leaf1:3")
        with pytest.raises(ZeroDivisionError):
            await subnet.wait_until_idle()
        client = SaClient(subnet.sim.attach("host1"), subnet.get_lid("host0"))
        assert (
            await client.send_query(
                SaQuery.from_fields(Method.GET, SaAttribute.NODE, NodeRecord, lid=subnet.get_lid("host5"))
            )
        ).records
    subnet.master.internal_errors.clear()
    await subnet.wait_until_idle(10)
    assert len(subnet.master.find_log_lines("IW100")) == 1
    assert not subnet.check_invariants()
