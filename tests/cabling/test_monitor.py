import asyncio

from ibweave.cabling.comparison import compare_plan
from ibweave.cabling.error_codes import BELOW_PLANNED_RATE, INVALID_PLAN, MISWIRED
from ibweave.config.configuration import Configuration
from ibweave.daemon import cabling_monitor
from tests.cabling.support import build_fabric, format_plan, list_rows
from tests.support.subnet import Subnet, simulated


async def wait_for_alarms(subnet, delay_s=3):
    await subnet.wait_until_idle(delay_s)
    return [alarm for alarm in subnet.master.event_log.get_active_alarms() if 240 <= alarm.code.number <= 244]


async def wait_for_codes(subnet):
    return [alarm.code for alarm in await wait_for_alarms(subnet)]


@simulated
async def test_miswired_cable_has_an_alarm_until_it_is_corrected(tmp_path):
    (path := tmp_path / "plan.csv").write_text(format_plan(list_rows()))
    subnet = await Subnet.bring_up(build_fabric(), cabling_plan_file=path)
    subnet.sim.cut("LEAF-1:3")
    assert not await wait_for_codes(subnet)
    subnet.sim.connect_link("node2 mlx5_3", "LEAF-2:20")
    (alarm,) = await wait_for_alarms(subnet)
    assert alarm.code == MISWIRED and "K0009" in alarm.text
    assert not subnet.check_invariants()
    subnet.sim.connect_link("node2 mlx5_3", "LEAF-1:3")
    assert not await wait_for_codes(subnet)
    subnet.sim.degrade_link("LEAF-1:33")
    assert await wait_for_codes(subnet) == [BELOW_PLANNED_RATE]


@simulated
async def test_reload_reads_the_plan_and_an_invalid_one_keeps_the_previous(tmp_path):
    subnet = await Subnet.bring_up(build_fabric(slow_label="K0030"), cabling_plan_file=(path := tmp_path / "plan.csv"))
    assert await wait_for_codes(subnet) == [INVALID_PLAN]
    assert not subnet.check_invariants()
    for text, expected_codes in (
        (format_plan(list_rows()), [BELOW_PLANNED_RATE]),
        ("", [BELOW_PLANNED_RATE, INVALID_PLAN]),
        (format_plan(list_rows()[:24]), []),
        (format_plan(list_rows()), [BELOW_PLANNED_RATE]),
    ):
        path.write_text(text)
        subnet.master.service.set_config(Configuration.from_options(cabling_plan_file=path))
        assert await wait_for_codes(subnet) == expected_codes
    subnet.master.service.set_config(Configuration())
    assert not await wait_for_codes(subnet)


@simulated
async def test_alarm_keeps_its_start_time_after_a_takeover(tmp_path):
    (path := tmp_path / "plan.csv").write_text(format_plan(list_rows()))
    subnet = Subnet(build_fabric())
    first = subnet.start_sm("node0 mlx5_0", cabling_plan_file=path, sm_priority=2)
    await asyncio.sleep(1)
    standby = subnet.start_sm("node1 mlx5_0", cabling_plan_file=path, sm_priority=1)
    subnet.sim.connect_link("LEAF-1:33", "SPINE-0:40")
    (alarm,) = await wait_for_alarms(subnet, 30)
    assert MISWIRED not in {each.code for each in standby.event_log.get_active_alarms()}
    await first.stop()
    assert await wait_for_alarms(subnet, 90) == [alarm]


@simulated
async def test_busy_sm_preempts_the_comparison_a_limited_number_of_times(tmp_path, monkeypatch):
    (path := tmp_path / "plan.csv").write_text(format_plan(list_rows()))
    subnet = await Subnet.bring_up(build_fabric(slow_label="K0030"))
    status_publisher, attempts = subnet.master.status_publisher, []

    def compare_while_busy(*arguments):
        attempts.append(arguments)
        status_publisher.set_busy()
        try:
            return compare_plan(*arguments)
        finally:
            status_publisher.set_idle()

    monkeypatch.setattr(cabling_monitor, "compare_plan", compare_while_busy)
    subnet.master.service.set_config(Configuration.from_options(cabling_plan_file=path))
    assert [alarm.code for alarm in await wait_for_alarms(subnet, 20)] == [BELOW_PLANNED_RATE]
    assert len(attempts) == cabling_monitor.MAX_PREEMPTIONS + 1
