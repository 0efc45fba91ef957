"""Behaviour that older firmware and older OpenSM releases depend on."""

import asyncio

import pytest

from ibweave.fabric.builder import Builder
from ibweave.sm import subnet_manager
from ibweave.wire.mad import Method
from ibweave.wire.smp import EXTENDED_SPEEDS_MODIFIER, Capability, PortInfo, SMInfo, Smp, SmpAttribute, SMState
from ibweave.wire.umad import HEADER_SIZE
from tests.support.subnet import Subnet, simulated


def record_smps(instance):
    """Return a list that collects the SMPs which `instance` sends."""
    smps, send = [], instance.sm._channel.send
    instance.sm._channel.send = lambda packet: (smps.append(Smp(packet[HEADER_SIZE:])), send(packet))
    return smps


def emulate_opensm(instance):
    instance.sm._replicator.handle_get = lambda modifier, payload: b""
    instance.sm._replicator._start_sessions = lambda: None


@simulated
async def test_extended_speeds_modifier_reaches_only_capable_ports_and_reveals_their_speed():
    builder = Builder()
    for local, remote, link in (("sm", "old", "4xQDR"), ("qib", "old", "4xQDR"), ("old", "new", "4xQDR")):
        if local != "old":
            builder.add_ca(local)
        builder.add_link(local, remote, link)
    builder.add_ca("fast")
    builder.add_link("fast", "new", "4xEDR")
    subnet = Subnet(builder.build())
    attributes, fabric, requests = subnet.sim._sma.attributes, subnet.sim.fabric, set()
    handle_port_info = attributes.handle_port_info

    def hide_extended_speeds(port, modifier, data):
        is_extended = modifier >= EXTENDED_SPEEDS_MODIFIER
        requests.add((bool(fabric.has_capability([port], Capability.EXTENDED_SPEEDS)[0]), is_extended))
        if (info := handle_port_info(port, modifier, data)) and not is_extended:
            PortInfo.speed_ext_active.put(info, 0)
        return info

    for handlers in (attributes.ca_handlers, attributes.switch_handlers):
        handlers[SmpAttribute.PORT_INFO] = hide_extended_speeds
    master = subnet.start_sm("sm", perfmgr=False)
    await subnet.wait_until_idle()
    master.kill()
    successor = subnet.start_sm("qib", perfmgr=False)
    await subnet.wait_until_idle(30)
    assert (False, True) not in requests
    assert (False, False) in requests
    discovered = successor.status_publisher.current.snapshot.fabric
    assert (PortInfo.speed_ext_active.get_column(discovered.port_info[discovered.get_linked_ports()]) > 0).sum() == 2


@pytest.mark.parametrize("old_sm_priority", [0, 9])
@pytest.mark.parametrize("is_old_sm_first", [False, True])
@simulated
async def test_sm_that_reveals_its_key_only_to_a_master_is_trusted(old_sm_priority, is_old_sm_first, monkeypatch):
    handle_request = subnet_manager.handle_sminfo_request

    def hide_sm_key(packet, local_info, *components):
        smp = Smp(packet[HEADER_SIZE:])
        if local_info.priority == old_sm_priority and SMInfo(smp.data[Smp.payload.span]).state != SMState.MASTER:
            local_info = SMInfo(local_info.replace(sm_key=0))
        return handle_request(packet, local_info, *components)

    monkeypatch.setattr(subnet_manager, "handle_sminfo_request", hide_sm_key)
    subnet, instances = Subnet("fattree2 4"), {}
    for host, priority in [("host0", 5), ("host7", old_sm_priority)][:: -1 if is_old_sm_first else 1]:
        instances[priority] = subnet.start_sm(host, sm_priority=priority, perfmgr=False)
        await subnet.wait_until_idle(3)
    assert subnet.master is instances[max(instances)]
    assert not instances[5].find_log_lines("IW402")


@simulated
async def test_trap_144_to_opensm_backs_off_so_that_its_discovery_can_finish():
    subnet = await Subnet.bring_up("fattree2 4", perfmgr=False)
    emulate_opensm(subnet.master)
    subnet.master.sm._handover.hand_over_by_rank = lambda port: asyncio.sleep(0, False)
    smps = record_smps(subnet.start_sm("host7", sm_priority=9, perfmgr=False))
    trap_counts = []
    for duration_s in (9, 3, 17, 6, 33):
        await asyncio.sleep(duration_s)
        trap_counts.append(sum(smp.method == Method.TRAP for smp in smps))
    assert trap_counts == [1, 2, 2, 3, 3]


@pytest.mark.parametrize("use_optimized_slvl", [False, True])
@simulated
async def test_multi_port_sl2vl_sets_obey_use_optimized_slvl(use_optimized_slvl):
    subnet = Subnet("star 4")
    smps = record_smps(subnet.start_sm(qos=True, qos_sl2vl=(1, 0), use_optimized_slvl=use_optimized_slvl))
    await subnet.wait_until_idle()
    assert any(smp.attribute == SmpAttribute.SL_TO_VL and smp.modifier >> 16 for smp in smps) == use_optimized_slvl
    switch_port = subnet.sim.fabric.peer[subnet.sim.resolve_port("host2")]
    assert subnet.sim.tables.get_vl(1, switch_port, 0) == 1
