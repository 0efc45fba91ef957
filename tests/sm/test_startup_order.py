"""The order in which a starting SM involves hosts and other SMs: none may act before this SM can serve it."""

import asyncio
from dataclasses import replace

import pytest

from ibweave.config.partitions import parse_partitions
from ibweave.daemon import service
from ibweave.sim.devices.hardware import PortEvent
from ibweave.wire.smp import Capability, PortState, SMControl, SMState
from tests.support.subnet import Subnet, simulated

HOSTS = [f"host{index}" for index in range(8)]
DEFAULT_PARTITION = "Default=0x7fff, ipoib: ALL=full;"


def set_partitions(instance, text):
    instance.sm.set_config(replace(instance.sm.config, partitions=parse_partitions(text, "partitions.conf")))


@pytest.mark.parametrize("new_sm_host", ["host0", "host7"])
@pytest.mark.parametrize("reassign_lids", [False, True])
@simulated
async def test_active_ports_get_one_client_reregister_after_the_sa_answers(new_sm_host, reassign_lids):
    subnet = await Subnet.bring_up("fattree2 4", perfmgr=False)
    subnet.master.kill()
    subnet.sim.preset_port_info("host3", lid=900)
    new_sm = subnet.start_sm(new_sm_host, perfmgr=False, reassign_lids=reassign_lids)
    is_sa_serving = {host: [] for host in HOSTS}

    def record_event(host, event):
        if event == PortEvent.REREGISTER:
            is_sa_serving[host].append(bool(new_sm.sa.get_groups()))

    for host in HOSTS:
        subnet.sim.add_event_listener(host, lambda event, host=host: record_event(host, event))
    await subnet.wait_until_idle(2)
    assert is_sa_serving == {host: [True] for host in HOSTS}
    assert not subnet.check_invariants()


@simulated
async def test_sa_has_a_partition_change_before_any_port_does():
    subnet = await Subnet.bring_up("fattree2 4", perfmgr=False)
    master, host = subnet.master, subnet.sim.resolve_port("host5")
    observations = []

    def record_sa_state(*_):
        subnet_index = master.sa._dispatcher.database.subnet_index
        has_group = any(group.record.pkey & 0x7FFF == 0x10 for group in master.sa.get_groups())
        observations.append((has_group, subnet_index.is_partition_member(sm_host, 0x8010)))

    sm_host = master.sm.context.fabric.port_guid.tolist().index(subnet.sim.fabric.port_guid[host])
    subnet.sim.pkey_change_hooks.append(record_sa_state)
    for text, expected in (("blue=0x10, ipoib: ALL=full;", (True, True)), ("", (False, False))):
        observations.clear()
        set_partitions(master, DEFAULT_PARTITION + text)
        await subnet.wait_until_idle()
        assert set(observations) == {expected}


@pytest.mark.parametrize("has_master", [False, True])
@simulated
async def test_is_sm_waits_for_the_routing_code_only_under_another_master(has_master, monkeypatch):
    is_compiled = asyncio.Event()
    subnet = await Subnet.bring_up("fattree2 4", perfmgr=False) if has_master else Subnet("fattree2 4")
    monkeypatch.setattr(service, "preload_kernels", lambda *_: is_compiled.wait())
    new_sm = subnet.start_sm("host7", sm_priority=9, perfmgr=False)
    await asyncio.sleep(20)
    assert bool(subnet.get_port_info("host7").capability_mask & Capability.IS_SM) != has_master
    assert subnet.master is subnet.instances[0]
    is_compiled.set()
    await subnet.wait_until_idle(1)
    assert subnet.master is new_sm
    assert subnet.get_port_info("host3").state == PortState.ACTIVE


@simulated
async def test_restart_on_the_same_port_does_not_wait_for_the_routing_code(monkeypatch):
    subnet = await Subnet.bring_up("fattree2 4", perfmgr=False)
    subnet.master.kill()
    monkeypatch.setattr(service, "preload_kernels", lambda *_: asyncio.Future())
    new_sm = subnet.start_sm(perfmgr=False)
    await subnet.wait_until_idle()
    assert new_sm.status_publisher.current.unresolved_faults == ()


@simulated
async def test_master_that_ignores_the_reply_to_its_handover_is_succeeded_without_a_second_discovery():
    subnet = await Subnet.bring_up("fattree2 4", sm_priority=5, perfmgr=False)
    first = subnet.master
    handover, has_handed_over = first.sm._handover, asyncio.Event()
    send_sminfo_set = handover.send_sminfo_set
    has_read_master = asyncio.Event()

    async def send_like_opensm(port, control):
        if control != SMControl.HANDOVER or has_handed_over.is_set():
            return False
        await has_read_master.wait()
        await send_sminfo_set(port, control)
        has_handed_over.set()
        return True

    async def wait_for_handover():
        has_read_master.set()
        await has_handed_over.wait()

    handover.send_sminfo_set = send_like_opensm
    second = subnet.start_sm("host7", sm_priority=10, perfmgr=False)
    second.sm.replication.replicator.catch_up = wait_for_handover
    await subnet.wait_until_idle(1)
    assert subnet.master is second
    assert first.status_publisher.current.state == SMState.STANDBY
    assert not second.find_log_lines("Entering STANDBY")
