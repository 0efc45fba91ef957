import asyncio

import pytest

from ibweave.sim.console import Console
from tests.sim.sim_fixture import SimFixture
from tests.support.subnet import Subnet, simulated


@simulated
async def test_unlink_and_relink_restore_topology():
    sim = (await SimFixture.bring_up("line 3")).sim
    console = Console(sim)
    original_peers = sim.fabric.peer.copy()
    assert await console.execute_line('Unlink "S-0002c90200000002"[3]') == ""
    assert (sim.fabric.peer != original_peers).sum() == 2
    await console.execute_line("unlink sw1")
    assert (sim.fabric.peer != original_peers).sum() == 6
    await console.execute_line("relink sw1")
    await asyncio.sleep(1)
    assert (sim.fabric.peer == original_peers).all()
    assert (await console.execute_line("check")).startswith("not Active")


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("explode", "'explode'"),
        ('unlink "sw0', "quote"),
        ("link sw0:1", "link PORT REMOTE_PORT"),
        ("link sw0 host1", '"sw0"'),
        ("off sw00", " sw0"),
        ("lose nan", "0 to 100"),
        ("count host0 errors 1", "symbol_errors"),
        ("degrade sw0", "no link"),
    ],
)
@simulated
async def test_invalid_command_returns_error_message(line, expected):
    assert expected in await Console(SimFixture("star 2").sim).execute_line(line)


@pytest.mark.parametrize(("engine", "has_loop"), [("lash", False), ("minhop", True)])
@simulated
async def test_check_follows_the_sls_of_path_records(engine, has_loop):
    subnet = await Subnet.bring_up("torus 6 1 1 1", routing_engine=(engine,), allow_credit_loops=has_loop)
    console = Console(subnet.sim)
    assert ("credit loop" in await console.execute_line("check")) == has_loop
    subnet.master.kill()
    assert "assumes one VL" in await console.execute_line("check")


@simulated
async def test_check_finds_the_credit_loop_of_a_wrong_sl2vl_table():
    subnet = await Subnet.bring_up("torus 6 1 1 1", routing_engine=("lash",))
    subnet.sim.tables.sl2vl_tables[:] = [bytes(8)] * subnet.sim.fabric.port_count
    assert (await Console(subnet.sim).execute_line("check")).startswith("credit loop")
