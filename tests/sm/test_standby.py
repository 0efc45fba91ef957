"""A standby's route to the master, its alarms under load, and its eligibility for a handover."""

import asyncio
from dataclasses import replace

import pytest

from ibweave.sm.election.transitions import ElectionState
from ibweave.sm.replication.protocol import LEGACY_MAGIC
from ibweave.wire.smp import SMControl, SMState
from tests.sm.test_election import get_port_guid, measure_time_until_up, start_master_and_standby
from tests.sm.test_replication import AppendLog, get_alarm_codes, start_sms
from tests.support.subnet import Subnet, simulated


async def cut_polling_route_after_packet_loss(subnet):
    subnet.sim.set_packet_loss(0.1)
    await asyncio.sleep(10)
    subnet.sim.set_packet_loss(0)
    await asyncio.sleep(1)
    subnet.sim.cut("leaf3:3")


@simulated
async def test_replication_resumes_quickly_after_the_polling_route_is_cut():
    subnet, _, states = await start_sms()
    await cut_polling_route_after_packet_loss(subnet)
    states[0].append_data(b"change")
    await asyncio.sleep(1.5)
    assert states[1].logs[0] == b"change"


@simulated
async def test_takeover_does_not_wait_for_timeouts_on_a_cut_route():
    subnet, master, standby = await start_master_and_standby()
    await cut_polling_route_after_packet_loss(subnet)
    await asyncio.sleep(0.05)
    stop_task = asyncio.create_task(master.stop())
    assert await measure_time_until_up(standby) < 1.5
    await stop_task


@pytest.mark.parametrize(("pause_s", "is_reported"), [(3, False), (15, True)])
@simulated
async def test_sminfo_timeout_is_reported_only_if_it_persists(pause_s, is_reported):
    subnet, master, standby = await start_master_and_standby()
    master.port.freeze()
    await asyncio.sleep(pause_s)
    master.port.unfreeze()
    await subnet.wait_until_idle(5)
    assert bool(standby.find_log_lines("IW401")) == is_reported


@simulated
async def test_configurations_are_not_compared_during_a_slow_import():
    subnet, master, states = await start_sms()
    standby = subnet.instances[1]
    config = replace(master.config, options=replace(master.config.options, subnet_timeout=20))
    states[1].write_delay_s = 6
    states[0].append_data(b"change")
    master.set_config(config)
    await asyncio.sleep(6)
    standby.sm.set_config(replace(config, options=replace(config.options, sm_priority=0)))
    await subnet.wait_until_idle(5)
    assert not standby.find_log_lines("IW405")


def emulate_release_0_1_0(instance):
    replicator = instance.sm.replication.replicator
    replicator._encode_beacon = lambda session: LEGACY_MAGIC.ljust(40, b"\0")
    replicator.handle_get = lambda modifier, payload: b""


@pytest.mark.parametrize("defect", ["release", "sa_key", "disk"])
@pytest.mark.parametrize("is_shutdown", [False, True])
@simulated
async def test_handover_prefers_a_synchronized_standby(defect, is_shutdown):
    subnet = Subnet("fattree2 4")
    states = [AppendLog(index) for index in range(3)]
    for host, priority, state in zip(("host0", "host7", "host4"), (10, 5, 1), states, strict=True):
        options = {"sa_key": 7} if (host, defect) == ("host7", "sa_key") else {}
        instance = subnet.start_sm(host, perfmgr=False, sm_priority=priority, **options)
        instance.sm.add_replicated_state(state)
        if (host, defect) == ("host7", "release"):
            emulate_release_0_1_0(instance)
        await subnet.wait_until_idle(1.5)
    master, defective, synchronized = subnet.instances
    states[1].is_disk_full = defect == "disk"
    states[0].append_data(b"change")
    await master.sm.wait_until_replicated()
    if is_shutdown:
        await master.stop()
    else:
        assert await master.sm.hand_over() == get_port_guid(subnet, "host4")
    await subnet.wait_until_idle(30)
    assert subnet.master is synchronized
    assert defective.status_publisher.current.state == SMState.STANDBY
    assert not defective.find_log_lines("Entering MASTER")
    assert 408 in get_alarm_codes(synchronized)
    assert await synchronized.sm.hand_over(get_port_guid(subnet, "host7")) == get_port_guid(subnet, "host7")


@simulated
async def test_handover_that_a_discovering_sm_accepts_and_ignores_is_repeated():
    subnet = await Subnet.bring_up("fattree2 4", sm_priority=5, perfmgr=False)
    first = subnet.master
    send_sminfo_set = first.sm._handover.send_sminfo_set

    async def accept_while_discovering(port, control):
        if control == SMControl.HANDOVER and second.status_publisher.current.state == SMState.DISCOVERING:
            await asyncio.sleep(0.1)  # until `second` has read that `first` is master
            return True
        return await send_sminfo_set(port, control)

    first.sm._handover.send_sminfo_set = accept_while_discovering
    second = subnet.start_sm("host7", sm_priority=10, perfmgr=False)
    resumed = asyncio.Event()
    second.sm.replication.replicator.catch_up = resumed.wait
    await asyncio.sleep(1)
    assert first.sm._state_machine.state is ElectionState.HANDOVER_PENDING
    resumed.set()
    await subnet.wait_until_idle(1)
    assert subnet.master is second
    assert first.sm._state_machine.state is ElectionState.STANDBY
