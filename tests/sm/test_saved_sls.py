"""A restart or a takeover keeps the SLs of the layered engines, which depend on the history of repairs."""

import numpy as np
import pytest

from ibweave.sim import checks
from ibweave.sm.state.sl_store import FILE_NAME
from tests.support.subnet import Subnet, simulated


def get_sls(subnet):
    """Return the master's SL for each pair of end ports, by the simulator's port indexes."""
    snapshot, sim_fabric = subnet.master.status_publisher.current.snapshot, subnet.sim.fabric
    port_by_guid = {int(snapshot.fabric.port_guid[port]): port for port in snapshot.fabric.get_end_ports().tolist()}
    end_ports = sim_fabric.get_end_ports()
    ports = np.array([port_by_guid[guid] for guid in sim_fabric.port_guid[end_ports].tolist()])
    sls = np.zeros((sim_fabric.port_count,) * 2, np.int64)
    sls[np.ix_(end_ports, end_ports)] = snapshot.routes.get_path_sl(snapshot.fabric, ports[:, None], ports[None])
    return sls


async def bring_up_and_repair(engine, has_standby=False):
    options = {"routing_engine": (engine,), "nue_max_num_vls": 0, "perfmgr": False}
    subnet = await Subnet.bring_up("torus 5 5 1 1", sm_priority=5, **options)
    if has_standby:
        subnet.start_sm("host13", **options)
    fabric = subnet.sim.fabric
    isl_ports = [
        port for port in fabric.get_linked_ports() if fabric.is_switch_port(np.array([port, fabric.peer[port]])).all()
    ]
    for port in isl_ports[3::29]:
        subnet.sim.cut(port)
        await subnet.wait_until_idle(1)
    await subnet.wait_until_idle(2)
    return subnet, options


@pytest.mark.parametrize(("engine", "has_standby"), [("dfsssp", False), ("lash", True), ("nue", False)])
@simulated
async def test_successor_keeps_every_sl(engine, has_standby):
    subnet, options = await bring_up_and_repair(engine, has_standby)
    expected = get_sls(subnet)
    assert expected.any()
    for round_index in range(2):
        previous_master = subnet.master
        previous_master.kill()
        if round_index or not has_standby:
            subnet.start_sm(previous_master.port.index, memory=previous_master.memory, **options)
        await subnet.wait_until_idle(3)
        assert np.array_equal(get_sls(subnet), expected)
        assert subnet.master.find_log_lines("IW301") == subnet.master.find_log_lines("Cleared IW301")
    assert checks.find_problems(subnet.sim, path_sl=lambda sources, targets: expected[sources, targets]) == []


@pytest.mark.parametrize("text", ["[]", '{"format": 2}', '{"format": 1, "switches": [[1, 2]], "sl": ""}', "\0"])
@simulated
async def test_damaged_file_is_reported_and_replaced(text):
    options = {"routing_engine": ("dfsssp",), "perfmgr": False}
    subnet = await Subnet.bring_up("torus 6 1 1 1", **options)
    memory = subnet.master.memory | {FILE_NAME: text}
    subnet.master.kill()
    subnet.start_sm(memory=memory, **options)
    await subnet.wait_until_idle(1)
    assert subnet.master.find_log_lines(FILE_NAME)
    assert subnet.master.find_log_lines("IW301")
    assert subnet.master.status_publisher.current.unresolved_faults == ()
    assert memory[FILE_NAME] != text
