"""Handovers, SMInfo commands, and masters that fail while they still answer SMInfo."""

import asyncio

import pytest

from ibweave.sm import error_codes
from ibweave.sm.election.transitions import ElectionEvent
from ibweave.wire.smp import SMState
from tests.sm.test_election import get_port_guid, start_master_and_standby
from tests.support.subnet import Subnet, simulated


def get_alarms(instance, code):
    return [entry for entry in instance.event_log.get_active_alarms() if entry.code is code]


def raise_error(*_):
    raise ZeroDivisionError


def break_routing_pass(instance):
    instance.sa.take_pending_changes = raise_error


def break_discovery(instance):
    instance.sm._context.smp_client.get_local_attribute = raise_error
    break_routing_pass(instance)


def break_routing_pass_and_handover(instance):
    instance.sm._context.smp_client.set = raise_error
    break_routing_pass(instance)


@simulated
async def test_a_preempted_master_stays_standby_when_a_trap_arrives_during_the_handover():
    subnet = await Subnet.bring_up("fattree2 4", sm_priority=5, perfmgr=False)
    first = subnet.master
    second = subnet.start_sm("host7", sm_priority=10, perfmgr=False)
    replicator = first.sm._replicator
    remote_sms = first.sm._remote_sms
    original_wait = replicator.wait_for_acknowledgements

    async def wait_with_trap(guid):
        for port in list(remote_sms.sm_info_by_port):
            first.sm.trap_handler._schedule_port_reread(port)
        await original_wait(guid)

    replicator.wait_for_acknowledgements = wait_with_trap
    await subnet.wait_until_idle(10)
    assert subnet.master is second
    assert [info.state for info in second.sm.get_all_sm_info()] == [SMState.STANDBY, SMState.MASTER]
    assert await second.sm.hand_over() == get_port_guid(subnet, "host0")


@simulated
async def test_repeated_handovers_succeed_in_both_directions_and_log_no_problem():
    subnet, first, second = await start_master_and_standby()
    for source, target in [(first, second), (second, first)] * 2:
        await source.sm.hand_over()
        await subnet.wait_until_idle(30)
        assert subnet.master is target
    assert not first.find_log_lines("IW") + second.find_log_lines("IW")


@simulated
async def test_shutdown_hands_over_to_resigned_sm():
    subnet, first, second = await start_master_and_standby()
    await first.sm.hand_over()
    await subnet.wait_until_idle(5)
    await second.sm.step_down()
    assert first.sm.get_local_sm_info().state == SMState.MASTER


@simulated
async def test_former_master_does_not_report_successor_settings_as_drift():
    subnet, first, second = await start_master_and_standby()
    await first.sm.hand_over()
    await subnet.wait_until_idle(5)
    second.kill()
    await subnet.wait_until_idle(5)
    assert subnet.master is first
    assert not first.find_log_lines("IW218")


@simulated
async def test_the_last_of_two_immediate_state_changes_takes_effect():
    _, _, standby = await start_master_and_standby()
    standby.sm._state_machine.dispatch_event(ElectionEvent.HANDOVER_RECEIVED)
    standby.sm._state_machine.dispatch_event(ElectionEvent.DISCOVER_RECEIVED)
    await asyncio.sleep(5)
    assert len(standby.find_log_lines("Entering DISCOVERING")) == 2
    assert not standby.find_log_lines("Entering MASTER")


@pytest.mark.parametrize("inject_bug", [break_routing_pass, break_discovery, break_routing_pass_and_handover])
@simulated
async def test_repeatedly_failing_master_steps_down_and_does_not_preempt_successor(inject_bug):
    subnet, first, second = await start_master_and_standby()
    inject_bug(first)
    subnet.sim.cut("leaf2:3")
    await asyncio.sleep(30)
    assert subnet.master is second
    await asyncio.sleep(400)
    assert subnet.master is second
    assert len(second.find_log_lines("Entering MASTER")) == 1
    assert not subnet.check_invariants("host7")
    assert get_alarms(first, error_codes.MASTER_FAILED)


@simulated
async def test_failed_master_takes_over_when_successor_stops():
    subnet, first, second = await start_master_and_standby()
    break_routing_pass(first)
    await asyncio.sleep(40)
    assert subnet.master is second
    del first.sa.take_pending_changes
    second.kill()
    await asyncio.sleep(5)
    assert first.status_publisher.current.unresolved_faults == ()
    assert not get_alarms(first, error_codes.MASTER_FAILED)


@simulated
async def test_a_failing_master_without_a_standby_keeps_retrying():
    subnet = await Subnet.bring_up("fattree2 4", perfmgr=False)
    master = subnet.master
    break_routing_pass(master)
    await asyncio.sleep(60)
    del master.sa.take_pending_changes
    await asyncio.sleep(6)
    assert master.status_publisher.current.unresolved_faults == ()
    assert len(master.find_log_lines("Entering MASTER")) == 1


@pytest.mark.parametrize("cut_port", [None, "leaf3:3", "leaf3:4"])
@simulated
async def test_a_standby_reports_links_that_the_master_leaves_in_init(cut_port):
    subnet, master, standby = await start_master_and_standby()
    if cut_port:
        subnet.sim.cut(cut_port)
    await subnet.wait_until_idle(5)
    resumed = asyncio.Event()
    serving_master = master.sm._state_machine.master_loop
    discover_fabric = serving_master._discover_fabric

    async def discover_when_resumed(*arguments):
        await resumed.wait()
        await discover_fabric(*arguments)

    serving_master._discover_fabric = discover_when_resumed
    subnet.sim.reboot("host3")
    await asyncio.sleep(50)
    assert not get_alarms(standby, error_codes.LINK_NOT_ACTIVATED)
    await asyncio.sleep(70)
    (alarm,) = get_alarms(standby, error_codes.LINK_NOT_ACTIVATED)
    assert "host3" in alarm.text
    resumed.set()
    await subnet.wait_until_idle(15)
    assert not standby.event_log.get_active_alarms()
    assert subnet.master is master


@simulated
async def test_the_smp_rate_of_a_standby_is_bounded():
    _, _, standby = await start_master_and_standby("fattree2 36")
    request_count = standby.sm.smp_counters.requests
    await asyncio.sleep(100)
    assert standby.sm.smp_counters.requests - request_count < 100 * 15
    assert not standby.find_log_lines("IW")
