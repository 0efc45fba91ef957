"""Without a partitions file, P_Keys of a deleted tenant are not mistaken for another SM's partitions."""

from tests.api.support import ApiFixture
from tests.support.subnet import Subnet, simulated


@simulated
async def test_restarted_sm_clears_pkey_of_deleted_tenant():
    subnet = await Subnet.bring_up("line 2 1")
    first = subnet.master
    api = ApiFixture(subnet, first)
    assert (await api.post("/v1/partitions/0x20/add", members=["host1"])).status == 200
    subnet.sim.cut("sw0:2")
    await subnet.wait_until_idle()
    assert (await api.send_request("DELETE", "/v1/partitions/0x20")).status == 200
    first.kill()
    subnet.sim.connect_link("sw0:2")
    assert 0x8020 in subnet.sim.get_pkeys("host1")

    second = subnet.start_sm(memory=first.memory)
    await subnet.wait_until_idle(2)

    assert set(subnet.sim.get_pkeys("host1")) - {0} == {0xFFFF}
    assert "IW220" not in {str(alarm.code) for alarm in second.event_log.get_active_alarms()}
