"""An SMA that pauses for up to 8 s costs no route, membership, reregistration or takeover."""

import asyncio
import contextlib
import random

import numpy as np
import pytest

from ibweave.config.partitions import StaticGroup
from ibweave.ipoib.sa_client import SaClient, build_join_query
from ibweave.sim.network.forwarding import get_multicast_ports
from ibweave.wire.mad import FIRST_MULTICAST_LID
from ibweave.wire.smp import LINK_LOCAL_PREFIX, NO_ROUTE, SmpAttribute
from tests.support.faults.configuration import DEFAULT_PKEY
from tests.support.subnet import Subnet, simulated

FABRIC = "fattree2 4"
DEVICES = ["host0", "leaf0", "spine0", "spine1", "leaf2", "leaf3", "host5", "host7"]


async def join_broadcast_group(subnet, host):
    group = StaticGroup.create_broadcast(DEFAULT_PKEY)
    port_guid = int(subnet.sim.fabric.port_guid[subnet.sim.resolve_port(host)])
    with contextlib.closing(subnet.sim.attach(host)) as port:
        query = build_join_query(group.mgid, LINK_LOCAL_PREFIX << 64 | port_guid, group.pkey)
        await SaClient(port, subnet.get_port_info(host).sm_lid).send_query(query)


async def observe_subnet(subnet, duration_s):
    """Return the lowest number of end ports, and of routes to them, that the master published."""
    counts = []
    for _ in range(int(duration_s / 0.1)):
        snapshot = subnet.master.status_publisher.current.snapshot
        end_ports = snapshot.fabric.get_end_ports()
        route_count = np.count_nonzero(snapshot.routes.lfts[snapshot.fabric.lid[end_ports]] != NO_ROUTE)
        counts.append((len(end_ports), route_count))
        await asyncio.sleep(0.1)
    return min(counts)


@pytest.mark.parametrize("seed", range(24))
@simulated
async def test_pause_at_any_moment_costs_nothing(seed):
    generator = random.Random(seed)
    subnet = await Subnet.bring_up(FABRIC, perfmgr=False, sweep_interval=2)
    subnet.start_sm("host6", perfmgr=False)
    await subnet.wait_until_idle(2)
    master = subnet.master
    await join_broadcast_group(subnet, "host1")
    await subnet.wait_until_idle()
    expected_counts = await observe_subnet(subnet, 0.1)
    line_counts = [len(instance.log) for instance in subnet.instances]

    await asyncio.sleep(generator.uniform(0, 2))
    subnet.sim.pause_sma(DEVICES[seed % len(DEVICES)], generator.choice([1, 3, 8]), generator.random() < 0.5)
    await asyncio.sleep(generator.choice([0, 0.3, 0.9]))
    await join_broadcast_group(subnet, "host5")
    await join_broadcast_group(subnet, "host7")

    assert await observe_subnet(subnet, 12) == expected_counts
    await subnet.wait_until_idle(5)
    assert subnet.master is master
    new_lines = [
        line for instance, count in zip(subnet.instances, line_counts, strict=True) for line in instance.log[count:]
    ]
    assert not [line for line in new_lines if "quarantined" in line or "Entering" in line]
    assert subnet.check_invariants() == []
    fabric = subnet.sim.fabric
    for host in ("host1", "host5", "host7"):
        leaf_port = fabric.peer[subnet.sim.resolve_port(host)]
        port_numbers = get_multicast_ports(subnet.sim.hardware, fabric.port_node[leaf_port], FIRST_MULTICAST_LID)
        assert fabric.port_number[leaf_port] in port_numbers


@pytest.mark.parametrize("device", ["leaf0", "leaf3", "spine0"])
@simulated
async def test_repair_waits_for_a_paused_switch(device):
    subnet = await Subnet.bring_up(FABRIC, perfmgr=False)
    expected_counts = await observe_subnet(subnet, 0.1)
    subnet.sim.pause_sma(device, 8)
    subnet.sim.cut("leaf2:4")
    assert await observe_subnet(subnet, 12) == expected_counts
    assert not subnet.master.find_log_lines("quarantined")
    assert subnet.check_invariants() == []


@simulated
async def test_mft_set_is_resent_while_the_switch_answers_only_other_attributes():
    subnet = await Subnet.bring_up(FABRIC, perfmgr=False)
    expected_counts = await observe_subnet(subnet, 0.1)
    subnet.sim.drop_attribute("leaf2", SmpAttribute.MULTICAST_FORWARDING)
    asyncio.get_running_loop().call_later(8, subnet.sim.clear_faults, "leaf2")
    await join_broadcast_group(subnet, "host5")
    assert await observe_subnet(subnet, 12) == expected_counts
    assert not subnet.master.find_log_lines("quarantined")
