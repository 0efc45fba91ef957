"""The TableProgrammer protocol, and verification as the last step before a forwarding table is written."""

import asyncio
import logging
from dataclasses import replace

import numpy as np
import pytest

from ibweave.config.configuration import Configuration, LoadResult
from ibweave.daemon.dry_run import build_report_on_port
from ibweave.events import EventLog
from ibweave.sm import error_codes, route_worker
from ibweave.sm.configure import mft, registry
from ibweave.sm.configure.failure_policy import Criticality, FailurePolicy
from ibweave.sm.configure.programmer import Phase, TableProgrammer
from ibweave.wire.mad import Method
from ibweave.wire.smp import DATA_SIZE, SmpAttribute
from tests.support.subnet import Subnet, simulated

LOW_PRIORITY_BLOCK = 1 << 16 | 1  # the first VL arbitration block of port 1, which the SM ignores without QoS
TOY_BLOCK = np.array([0, 77] + [0] * (DATA_SIZE - 2), np.uint8)


class ToyProgrammer(TableProgrammer):
    table_name = "toy table"
    read_phase = Phase.AFTER_ROUTING
    write_phases = (Phase.AFTER_ROUTING,)

    def __init__(self, context):
        self.context = context
        self.correct_switches = set()
        self.failure_policy = FailurePolicy(context, self.invalidate_ports)

    def list_unconfirmed_switches(self):
        return np.setdiff1d(self.context.fabric_state.get_switch_management_ports(), list(self.correct_switches))

    async def find_differing_switches(self, switches):
        replies = await self.context.smp_client.get(switches, SmpAttribute.VL_ARBITRATION, LOW_PRIORITY_BLOCK)
        return switches[(replies.data != TOY_BLOCK).any(axis=1)]

    async def write_block(self, switches, block):
        data = np.tile(block, (len(switches), 1))
        return await self.context.smp_client.set(switches, SmpAttribute.VL_ARBITRATION, LOW_PRIORITY_BLOCK, data)

    async def read_current(self, inputs):
        switches = self.list_unconfirmed_switches()
        self.correct_switches.update(np.setdiff1d(switches, await self.find_differing_switches(switches)).tolist())

    def compute_changes(self, inputs):
        return self.list_unconfirmed_switches()

    async def apply_changes(self, changes, phase):
        replies = await self.write_block(changes, TOY_BLOCK)
        self.correct_switches.update(changes.tolist())
        await self.failure_policy.handle_replies(changes, replies, "its toy table", Criticality.REQUIRED)
        return True

    async def describe_changes(self, changes):
        return {"Toy": [f"{len(changes)} switches"]}

    async def audit(self, scope):
        return await self.find_differing_switches(scope.switches)

    def invalidate_ports(self, ports):
        self.correct_switches.difference_update(ports.tolist())


async def build_report(subnet):
    loaded = LoadResult(Configuration.from_options(), ())
    return await build_report_on_port(subnet.sim.attach("host5"), loaded, EventLog(logging.Logger("", 99)), None)


@simulated
async def test_registered_table_is_shown_by_dry_run_written_and_audited(monkeypatch):
    instances = []

    def create_toy_programmer(components):
        instances.append(ToyProgrammer(components.context))
        return instances[-1]

    monkeypatch.setattr(registry, "PROGRAMMER_FACTORIES", [*registry.PROGRAMMER_FACTORIES, create_toy_programmer])
    subnet = Subnet("fattree2 4")
    assert (await build_report(subnet))["Toy"] == ["6 switches"]
    assert Method.SET not in {method for method, _ in subnet.sim.census}

    subnet.start_sm()
    await subnet.wait_until_idle(1)
    toy = instances[-1]
    assert (await build_report(subnet))["Toy"] == ["0 switches"]

    await toy.write_block(np.array([min(toy.correct_switches)]), np.zeros_like(TOY_BLOCK))
    assert (await build_report(subnet))["Toy"] == ["1 switches"]
    await subnet.master.sm.run_heavy_sweep()
    assert (await build_report(subnet))["Toy"] == ["0 switches"]


@simulated
async def test_lfts_changed_after_routing_are_not_written(monkeypatch):
    def clear_live_entries(routes, *_):
        lfts = routes.lfts.copy()
        lfts[1:3, 0] = 255
        return replace(routes, lfts=lfts)

    monkeypatch.setattr(route_worker, "clear_routes_to_unmanaged_ports", clear_live_entries)
    subnet = Subnet("fattree2 4")
    subnet.start_sm()
    await subnet.wait_until_idle(1)
    assert error_codes.ROUTING_FAILED in {entry.code for entry in subnet.master.sm.context.event_log.get_history()}
    assert not subnet.sim.census[Method.SET, SmpAttribute.LINEAR_FORWARDING]


@pytest.mark.parametrize("is_flooding", [False, True])
@simulated
async def test_tree_that_fails_verification_is_not_written(monkeypatch, is_flooding):
    compute_tree_masks = mft.compute_tree_masks

    def flood_all_ports(*arguments):
        return compute_tree_masks(*arguments) | 0b11110

    if is_flooding:
        monkeypatch.setattr(mft, "compute_tree_masks", flood_all_ports)
    subnet = await Subnet.bring_up("fattree2 4")
    master = subnet.master
    ca_ports = master.sm.context.fabric.get_ca_ports()
    changes = [mft.MlidMembers(ca_ports, ca_ports[:0])]
    update_groups = mft.MftProgrammer.update_groups
    monkeypatch.setattr(
        mft.MftProgrammer,
        "update_groups",
        lambda self, _: update_groups(self, {0xC005: changes.pop()} if changes else {}),
    )
    master.sm.notify_sa_changes()
    await asyncio.sleep(1)
    assert master.status_publisher.current.snapshot.mft_masks[5].any() != is_flooding
    assert bool(master.internal_errors) == is_flooding
    master.internal_errors.clear()
