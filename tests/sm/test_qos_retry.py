"""Failed Sets of QoS tables are repeated, since a device may recover without a reboot."""

import pytest

from ibweave.wire.smp import SmpAttribute
from tests.opensm_compat.test_qos import QOS, build_mixed_fabric, get_sl2vl_tables, reload_options
from tests.support.subnet import Subnet, simulated


@pytest.mark.parametrize("fault", ["reject", "drop_attribute"])
@pytest.mark.parametrize("is_qos_enabled", [True, False])
@simulated
async def test_a_recovered_device_gets_its_tables_and_iw230_is_cleared(fault, is_qos_enabled):
    subnet = await Subnet.bring_up(build_mixed_fabric(), **({} if is_qos_enabled else QOS))
    getattr(subnet.sim, fault)("far", SmpAttribute.SL_TO_VL)
    await reload_options(subnet, **(QOS if is_qos_enabled else {"qos": False}))
    await subnet.wait_until_idle(50)
    assert [str(alarm.code) for alarm in subnet.master.event_log.get_active_alarms()] == ["IW230"]

    subnet.sim.clear_faults("far")
    await subnet.wait_until_idle(70)
    assert not subnet.master.event_log.get_active_alarms()
    assert get_sl2vl_tables(subnet, "far") == {"01234567765432f0" if is_qos_enabled else "0123456701234567"}
