import asyncio

from ibweave.perfmgr import error_codes
from tests.support.subnet import Subnet, simulated


@simulated
async def test_degraded_link_and_rising_errors_both_raise_alarms():
    subnet = await Subnet.bring_up("fattree2 4")
    sim = subnet.sim
    event_log = subnet.master.service.event_log
    await asyncio.sleep(30)
    assert not event_log.get_active_alarms()
    degraded = sim.resolve_port("leaf1:3")
    failing = sim.resolve_port("leaf2:4")
    sim.degrade_link(degraded)
    sim.counters.set_rates(failing, symbol_errors=5)
    await asyncio.sleep(15)
    text_by_code = {entry.code: entry.text for entry in event_log.get_active_alarms()}
    assert sim.fabric.format_port(degraded) in text_by_code[error_codes.DEGRADED_LINK]
    assert text_by_code[error_codes.ERRORS_RISING].startswith(sim.fabric.format_port(failing))
