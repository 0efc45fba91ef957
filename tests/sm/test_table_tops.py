"""Firmware that refuses LFT and MFT blocks above the table's top, or applies a block partly."""

import numpy as np
import pytest

from ibweave.config.partitions import StaticGroup
from ibweave.ipoib.sa_client import SaClient, build_join_query
from ibweave.sim import checks
from ibweave.sim.network import forwarding
from ibweave.wire.mad import FIRST_MULTICAST_LID
from ibweave.wire.sa import MCMemberRecord
from ibweave.wire.smp import LINK_LOCAL_PREFIX, MLIDS_PER_BLOCK, Smp, SmpAttribute, SwitchInfo
from tests.sm.test_firmware import intercept_sets
from tests.support.subnet import Subnet, simulated

BROADCAST = StaticGroup.create_broadcast(0x7FFF)
HIGH_LID = 300  # in LFT block 4


async def start_sm(subnet):
    subnet.start_sm("host0", perfmgr=False)
    await subnet.wait_until_idle(1)


async def bring_up_without_host7(action):
    subnet = Subnet("fattree2 4")
    for switch in subnet.sim.fabric.switches.tolist():
        subnet.sim.restrict_blocks_above_top(switch, action)
    subnet.sim.power_off("host7")
    await start_sm(subnet)
    return subnet


async def add_host7(subnet):
    subnet.sim.power_on("host7")
    subnet.sim.preset_port_info("host7", lid=HIGH_LID)
    await subnet.wait_until_idle(1)


async def join_groups(subnet, hosts, group_count):
    """Join the broadcast group and `group_count` new groups. Return the last group's MLID."""
    for host in hosts:
        client = SaClient(subnet.sim.attach(host), subnet.get_lid("host0"))
        gid = LINK_LOCAL_PREFIX << 64 | int(subnet.sim.fabric.port_guid[subnet.sim.resolve_port(host)])
        group = None
        for mgid in [BROADCAST.mgid, *(0xFF12 << 112 | index + 1 for index in range(group_count))]:
            response = await client.send_query(build_join_query(mgid, gid, BROADCAST.pkey, template=group))
            group = MCMemberRecord(response.records[0])
    await subnet.wait_until_idle(1)
    return group.mlid


def count_receivers(subnet, sender, mlid):
    sim = subnet.sim
    return len(forwarding.trace_route(sim.hardware, sim.resolve_port(sender), mlid, 0, 0xFFFF).arrivals)


def get_tops(subnet, field):
    fabric = subnet.sim.fabric
    return field.get_column(fabric.switch_info[fabric.switches])


def assert_fault_free(subnet):
    assert not subnet.check_invariants()
    assert subnet.master.status_publisher.current.unresolved_faults == ()
    assert not subnet.master.find_log_lines("IW205")


@pytest.mark.parametrize("action", ["reject", "ignore"])
@simulated
async def test_cold_bring_up_sends_each_lft_block_once(action):
    subnet = Subnet("fattree2 4")
    switches = subnet.sim.fabric.switches.tolist()
    for switch in switches:
        subnet.sim.restrict_blocks_above_top(switch, action)
    subnet.sim.preset_port_info("host7", lid=HIGH_LID)
    await start_sm(subnet)
    assert_fault_free(subnet)
    assert subnet.count_sets(SmpAttribute.LINEAR_FORWARDING) == 5 * len(switches)
    assert subnet.count_sets(SmpAttribute.SWITCH_INFO) == 3 * len(switches)  # the first Set, and one for each top


@pytest.mark.parametrize("action", ["reject", "ignore"])
@simulated
async def test_tops_cross_block_boundaries_without_a_loop_and_survive_a_restart(action):
    subnet = await bring_up_without_host7(action)
    checks.forbid_loops(subnet.sim)
    await add_host7(subnet)
    assert set(get_tops(subnet, SwitchInfo.linear_top)) == {HIGH_LID}
    assert_fault_free(subnet)

    mlid = await join_groups(subnet, ["host1", "host4", "host7"], MLIDS_PER_BLOCK)
    assert mlid >= FIRST_MULTICAST_LID + MLIDS_PER_BLOCK
    assert count_receivers(subnet, "host1", mlid) == 2
    assert_fault_free(subnet)

    await subnet.master.stop()
    subnet.sim.reboot("spine0")
    await start_sm(subnet)
    assert count_receivers(subnet, "host1", mlid) == 2
    assert_fault_free(subnet)


@simulated
async def test_stale_mft_entries_of_adjacent_switches_are_not_exposed_together():
    subnet = await bring_up_without_host7("reject")
    sim, exposed_names = subnet.sim, []
    stale_block = (0b11110).to_bytes(2) * MLIDS_PER_BLOCK
    for tables in sim.hardware.forwarding.values():
        tables.mft[1, 0] = stale_block

    def record_exposed_switches(*_):
        raised = sim.fabric.switches[
            get_tops(subnet, SwitchInfo.multicast_top) >= FIRST_MULTICAST_LID + MLIDS_PER_BLOCK
        ]
        exposed = [switch for switch in raised.tolist() if sim.hardware.forwarding[switch].mft[1, 0] == stale_block]
        exposed_names.append("".join(map(sim.fabric.format_node, exposed)))

    sim.block_write_hooks.append(record_exposed_switches)
    await join_groups(subnet, ["host1"], MLIDS_PER_BLOCK)
    assert any(exposed_names)
    assert not [names for names in exposed_names if "leaf" in names and "spine" in names]


@simulated
async def test_linear_fdb_top_is_restored_if_the_blocks_are_rejected():
    subnet = Subnet("fattree2 4")
    subnet.sim.reject("spine0", SmpAttribute.LINEAR_FORWARDING)
    await start_sm(subnet)
    is_spine0 = subnet.sim.fabric.switches == subnet.sim.resolve_node("spine0")
    assert np.array_equal(get_tops(subnet, SwitchInfo.linear_top) == 0, is_spine0)


@pytest.mark.parametrize("set_count", [1, 2])
@simulated
async def test_partly_applied_lft_block_is_resent(set_count):
    subnet = Subnet("fattree2 4")
    subnet.sim.apply_sets_partly("spine0", SmpAttribute.LINEAR_FORWARDING, set_count)
    await start_sm(subnet)
    assert_fault_free(subnet)
    assert subnet.count_sets(SmpAttribute.LINEAR_FORWARDING) == len(subnet.sim.fabric.switches) + set_count


@simulated
async def test_lft_block_that_differs_three_times_quarantines_the_switch_until_it_recovers():
    subnet = Subnet("fattree2 4")
    subnet.sim.apply_sets_partly("spine0", SmpAttribute.LINEAR_FORWARDING, 3)
    await start_sm(subnet)
    assert subnet.master.find_log_lines("IW204")
    await subnet.wait_until_idle(130)
    assert_fault_free(subnet)


@pytest.mark.parametrize(("set_count", "is_rejected"), [(2, False), (1000, True)])
@simulated
async def test_partly_applied_mft_block_is_resent_or_reported(set_count, is_rejected):
    subnet = await bring_up_without_host7("reject")
    await join_groups(subnet, ["host1"], 4)
    subnet.sim.apply_sets_partly("leaf2", SmpAttribute.MULTICAST_FORWARDING, set_count)
    mlid = await join_groups(subnet, ["host4"], 4)
    assert bool(subnet.master.find_log_lines("IW205")) == is_rejected
    assert count_receivers(subnet, "host1", mlid) == (0 if is_rejected else 1)


@pytest.mark.parametrize(
    ("attribute", "offset", "bits", "is_ignored"),
    [
        (SmpAttribute.LINEAR_FORWARDING, 39, 0x01, False),
        (SmpAttribute.LINEAR_FORWARDING, 40, 0x01, True),  # LinearFDBCap is 40
        (SmpAttribute.MULTICAST_FORWARDING, 1, 0x10, False),
        (SmpAttribute.MULTICAST_FORWARDING, 1, 0x20, True),  # the switch has 4 ports
        (SmpAttribute.MULTICAST_FORWARDING, 39, 0x01, False),
        (SmpAttribute.MULTICAST_FORWARDING, 41, 0x01, True),  # MulticastFDBCap is 20
    ],
)
@simulated
async def test_reply_bits_of_missing_ports_and_entries_are_ignored(attribute, offset, bits, is_ignored):
    fabric = Subnet("fattree2 4").sim.fabric
    SwitchInfo.linear_cap.set_column(fabric.switch_info, 40)
    SwitchInfo.multicast_cap.set_column(fabric.switch_info, 20)
    subnet = Subnet(fabric)

    def invert_reply_bits(serve, mad):
        has_reply = serve(mad)
        mad[Smp.payload.span.start + offset] ^= bits
        return has_reply

    intercept_sets(subnet, "spine0", attribute, invert_reply_bits)
    await start_sm(subnet)
    assert bool(subnet.master.find_log_lines("rejects its")) != is_ignored
