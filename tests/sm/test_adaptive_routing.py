"""A takeover from an SM that enabled adaptive routing (AR)."""

import asyncio

import pytest

from ibweave.config.configuration import Configuration
from ibweave.sim.network.forwarding import trace_route
from ibweave.wire.mad import Method
from ibweave.wire.nvidia import AR_FEATURE_NAMES, ARInfo, HierarchyInfo, VirtualizationInfo
from ibweave.wire.smp import Capability, Capability2, NodeInfo, SmpAttribute
from tests.opensm_compat.test_dry_run import run_and_check_dry_run
from tests.support.subnet import Subnet, simulated

SWITCHES = ("leaf0", "leaf1", "leaf2", "leaf3", "spine0", "spine1")
ALL_FEATURES = {field.name: 1 for field in AR_FEATURE_NAMES}


def create_subnet():
    subnet = Subnet("fattree2 4")
    for switch in SWITCHES:
        subnet.sim.preset_adaptive_routing(switch)
    return subnet


async def create_abandoned_subnet(**features):
    """Return a configured subnet without an SM. The groups of both spines send host7's packets to leaf1."""
    subnet = create_subnet()
    old_sm = subnet.start_sm()
    await subnet.wait_until_idle()
    old_sm.kill()
    for switch in SWITCHES:
        groups = {subnet.get_lid("host7"): [2]} if "spine" in switch else {}
        subnet.sim.preset_adaptive_routing(switch, groups, **features or ALL_FEATURES)
    return subnet


def get_state(subnet, switch):
    return subnet.sim.tables.adaptive_routing[subnet.sim.resolve_node(switch)]


def get_enabled_switches(subnet):
    return [name for name in SWITCHES if any(bit.get(get_state(subnet, name).info.data) for bit in AR_FEATURE_NAMES)]


def is_host7_reachable(subnet):
    route = trace_route(subnet.sim.hardware, subnet.sim.resolve_port("host0"), subnet.get_lid("host7"), 0, 0xFFFF)
    return route.arrivals == [subnet.sim.resolve_port("host7")]


def get_alarms(instance):
    return [(alarm.code.number, alarm.text.split('"')[1]) for alarm in instance.status_publisher.current.alarms]


async def measure_time_until_reported(subnet, **options):
    loop = asyncio.get_running_loop()
    started_at = loop.time()
    publisher = subnet.start_sm(**options).status_publisher
    await publisher.wait_until(lambda: publisher.current.unresolved_faults is not None)
    return loop.time() - started_at


def test_enable_bits_are_at_the_documented_offsets():
    assert ARInfo.pack(**ALL_FEATURES) == bytes(3) + b"\x31" + bytes(18) + b"\xd0" + bytes(41)


@pytest.mark.parametrize("features", [ALL_FEATURES, *({name: 1} for name in ALL_FEATURES)], ids="+".join)
@simulated
async def test_takeover_disables_every_feature_before_the_first_lft_set(features):
    subnet = await create_abandoned_subnet(**features)
    assert is_host7_reachable(subnet) == features.keys().isdisjoint({"ar_enabled", "hbf_enabled"})
    enabled_at_writes = []
    subnet.sim.block_write_hooks.append(lambda *_: enabled_at_writes.append(get_enabled_switches(subnet)))
    sm = subnet.start_sm(lmc=1)
    await subnet.wait_until_idle(1)
    assert enabled_at_writes
    assert not any(enabled_at_writes)
    assert sm.status_publisher.current.unresolved_faults == ()
    assert is_host7_reachable(subnet)
    assert not subnet.check_invariants()


@pytest.mark.parametrize("fault", ["read_only", "rejected", "dropped"])
@simulated
async def test_failure_keeps_the_subnet_partly_up_across_a_restart_until_it_is_repaired(fault):
    subnet = await create_abandoned_subnet()
    get_state(subnet, "leaf2").is_read_only = fault == "read_only"
    if fault != "read_only":
        (subnet.sim.reject if fault == "rejected" else subnet.sim.drop_attribute)("leaf2", SmpAttribute.AR_INFO)
    sm = subnet.start_sm()
    await subnet.wait_until_idle(25)
    sm.kill()
    sm = subnet.start_sm(memory=sm.memory)
    await subnet.wait_until_idle(45)
    assert get_enabled_switches(subnet) == ["leaf2"]
    assert get_alarms(sm) == [(250, "leaf2")]
    assert not any(instance.find_log_lines("SUBNET UP") for instance in subnet.instances[1:])
    assert not sm.sm.context.quarantine.entries

    get_state(subnet, "leaf2").is_read_only = False
    subnet.sim.clear_faults("leaf2")
    await subnet.wait_until_idle(12)
    assert not get_enabled_switches(subnet)
    assert not get_alarms(sm)
    assert sm.status_publisher.current.unresolved_faults == ()


@simulated
async def test_later_timeouts_do_not_clear_the_alarm():
    subnet = await create_abandoned_subnet()
    get_state(subnet, "spine1").is_read_only = True
    sm = subnet.start_sm()
    await subnet.wait_until_idle(1)
    subnet.sim.drop_attribute("spine1", SmpAttribute.GENERAL_INFO)
    await subnet.wait_until_idle(25)
    assert get_alarms(sm) == [(250, "spine1")]


@simulated
async def test_unresponsive_switch_has_an_alarm_only_until_it_answers_node_info():
    subnet = create_subnet()
    subnet.sim.drop_attribute("spine1", SmpAttribute.GENERAL_INFO)
    await measure_time_until_reported(subnet, sweep_interval=0)
    subnet.sim.drop_attribute("spine1", SmpAttribute.NODE_INFO)
    await subnet.wait_until_idle(20)
    assert get_alarms(subnet.master) == [(250, "spine1")]
    subnet.sim.clear_faults("spine1")
    subnet.sim.drop_attribute("spine1", SmpAttribute.GENERAL_INFO)
    await subnet.wait_until_idle(15)
    assert not get_alarms(subnet.master)


@simulated
async def test_reboot_clears_the_alarm():
    subnet = await create_abandoned_subnet()
    get_state(subnet, "spine1").is_read_only = True
    sm = subnet.start_sm()
    await subnet.wait_until_idle(1)
    assert get_alarms(sm) == [(250, "spine1")]
    subnet.sim.reboot("spine1")
    await subnet.wait_until_idle(8)
    assert (250, "spine1") not in get_alarms(sm)
    assert sm.status_publisher.current.unresolved_faults == ()


@simulated
async def test_switch_that_boots_with_ar_enabled_is_corrected_without_a_sweep():
    subnet = create_subnet()
    subnet.start_sm(sweep_interval=0)
    await subnet.wait_until_idle()
    subnet.sim.reboot("spine1", 1)
    subnet.sim.preset_adaptive_routing("spine1", ar_enabled=1)
    await subnet.wait_until_idle(8)
    assert not get_enabled_switches(subnet)


@simulated
async def test_sweep_disables_ar_that_another_tool_enabled():
    subnet = create_subnet()
    sm = subnet.start_sm()
    await subnet.wait_until_idle(1)
    assert not subnet.count_sets(SmpAttribute.AR_INFO)
    for _ in range(2):
        subnet.sim.preset_adaptive_routing("spine0", hbf_enabled=1)
        await subnet.wait_until_idle(25)
        assert not get_enabled_switches(subnet)
    assert sm.find_log_lines('ARInfo of "spine0"')


@pytest.mark.parametrize("fault", ["reject", "drop_attribute"])
@simulated
async def test_switches_without_vendor_attributes_delay_no_bring_up_and_stay_in_the_subnet(fault):
    baseline_s = await measure_time_until_reported(Subnet("fattree2 4"))
    subnet = create_subnet()
    for switch in SWITCHES:
        getattr(subnet.sim, fault)(switch, SmpAttribute.GENERAL_INFO)
    assert await measure_time_until_reported(subnet) == pytest.approx(baseline_s, abs=0.01)  # in virtual time
    await subnet.wait_until_idle(25)
    subnet.master.kill()
    sm = subnet.start_sm()
    await subnet.wait_until_idle(25)
    assert sm.status_publisher.current.unresolved_faults == ()
    assert not get_alarms(sm)
    assert bool(sm.find_log_lines("IW251")) == (fault == "drop_attribute")
    assert not subnet.sim.census[Method.GET, SmpAttribute.AR_INFO]
    assert not subnet.check_invariants()


@simulated
async def test_switches_of_other_vendors_get_no_vendor_attribute():
    subnet = create_subnet()
    NodeInfo.vendor_id.set_column(subnet.sim.fabric.node_info, 0x1175)
    subnet.start_sm()
    await subnet.wait_until_idle(25)
    assert max(attribute for _, attribute in subnet.sim.census) < 0xFF00


@simulated
async def test_dry_run_reports_ar_virtual_ports_and_planes():
    subnet = await create_abandoned_subnet(ar_enabled=1, hbf_enabled=1)
    sim = subnet.sim
    sim.reject("leaf3", SmpAttribute.AR_INFO)
    for host, capability in (("host1", "VIRTUALIZATION"), ("host2", "VIRTUALIZATION"), ("host3", "XDR")):
        mask = subnet.get_port_info(host).capability_mask | Capability.MASK2
        sim.preset_port_info(host, capability_mask=int(mask), capability_mask2=int(Capability2[capability]))
    sim.reject("host2", SmpAttribute.VIRTUALIZATION_INFO)
    sim._sma.attributes.ca_handlers |= {
        SmpAttribute.VIRTUALIZATION_INFO: lambda *_: VirtualizationInfo.pack(enabled=1, top_index=4),
        SmpAttribute.VPORT_STATE: lambda *_: bytes.fromhex("441244"),  # index 5 is above top_index
        SmpAttribute.HIERARCHY_INFO: lambda port, modifier, data: HierarchyInfo.pack(
            template=5 if modifier == 0x101 else 1, top_active_index=1
        ),
    }
    topics = await run_and_check_dry_run(subnet, Configuration.from_options())
    assert "disable adaptive routing, hash-based forwarding on 5 switches" in topics["Routes"]
    assert 'not be reported as up: "leaf3"' in topics["Routes"]
    assert '2 active virtual ports on "host1"' in topics["NVIDIA"]
    assert 'could be read on "host2"' in topics["NVIDIA"]
    assert 'unrelated links: "host3"' in topics["NVIDIA"]
    assert get_enabled_switches(subnet) == list(SWITCHES)
