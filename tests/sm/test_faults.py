"""A few hundred fault seeds, and proof that their oracles catch injected bugs."""

import numpy as np
import pytest

from ibweave.api.routes import status
from ibweave.routing.update import write_order
from ibweave.runtime_config import tenant_table
from ibweave.runtime_config.crdt import embedded, log_file
from ibweave.sm import master_loop
from ibweave.sm.configure import lft, lid_assignment
from ibweave.sm.configure.pkeys import changes, programmer, retention
from ibweave.sm.election import master_role
from ibweave.sm.health import fault_history
from tests.support.faults.profiles import DEVICE_FAULTS, DIVERGENCE, FAULTS_AND_OPERATIONS, FIRST_HUNG_SEED
from tests.support.faults.scenario import Trace, run_seed


@pytest.mark.parametrize("first", [*range(0, 200, 25), *range(FIRST_HUNG_SEED, FIRST_HUNG_SEED + 50, 25)])
def test_seeds(first):
    for seed in range(first, first + 25):
        try:
            run_seed(seed)
        except Exception as error:
            error.add_note(f"Replay with: python -m tests.support.faults {seed}")
            raise


def test_cable_swap_during_discovery_leaves_no_duplicate_guid_alarm():
    run_seed(8721, profile=DEVICE_FAULTS)


@pytest.mark.parametrize("seed", [3, 11, 26])
def test_seed_replays_exactly(seed):
    first, second = Trace(), Trace()
    run_seed(seed, first)
    run_seed(seed, second)
    assert first.format_lines() == second.format_lines()
    assert first.smp_counts == second.smp_counts
    assert len(first.format_lines()) > 5
    assert first.smp_counts.total() > 0


def write_in_any_order(monkeypatch):
    def plan_single_phase(fabric, current, previous, routes):
        differs = (current != routes.lfts).reshape(-1, 64, current.shape[1]).any(axis=1)
        blocks, switches = np.nonzero(differs & fabric.present[fabric.first_port[fabric.switches]])
        yield write_order.WritePhase(
            switches, blocks, routes.lfts.reshape(-1, 64, current.shape[1])[blocks, :, switches]
        )

    monkeypatch.setattr(lft, "plan_write_phases", plan_single_phase)


def forget_lids_in_use(monkeypatch):
    assign = lid_assignment.LidAllocator.assign_lids
    monkeypatch.setattr(
        lid_assignment.LidAllocator,
        "assign_lids",
        lambda allocator, requests, taken, *rest: (
            allocator.ranges_by_guid.clear() or assign(allocator, requests, [], *rest)
        ),
    )


def ignore_other_masters(monkeypatch):
    async def skip_resolution(_):
        pass

    monkeypatch.setattr(master_role.MasterRole, "_resolve_master_conflict", skip_resolution)


def skip_pkey_enforcement(monkeypatch):
    monkeypatch.setattr(
        changes.PKeyChanges,
        "_compute_enforcement_tables",
        lambda self, ca_ports, switch_ports, current: switch_ports[:0],
    )


def skip_repairs(monkeypatch):
    compute_routes = master_loop.RouteWorker.compute_routes

    async def compute_routes_once(self, *arguments):
        routes = await compute_routes(self, *arguments)  # it also consumes the rebalancer's steps
        first_routes = getattr(self, "first_routes", None)
        if not (first_routes and routes and first_routes.fabric.port_count == routes.fabric.port_count):
            self.first_routes = routes
        return self.first_routes

    monkeypatch.setattr(master_loop.RouteWorker, "compute_routes", compute_routes_once)


def ignore_standby_changes(monkeypatch):
    monkeypatch.setattr(embedded.EmbeddedStore, "is_bidirectional", False)


def acknowledge_without_saving(monkeypatch):
    async def discard_record(*_):
        pass

    monkeypatch.setattr(log_file.LogFile, "append_record", discard_record)


def hide_conflicts(monkeypatch):
    monkeypatch.setattr(tenant_table.TenantTable, "get_conflicts", lambda _: ())


def overwrite_pkeys_when_stale(monkeypatch):
    monkeypatch.setattr(retention, "_select_suspect_ports", lambda context, staleness, ports, risk: ports[:0])


def open_default_partition_briefly(monkeypatch):
    """The end state is right, so only the check of each Set can catch this."""
    write_tables = programmer.write_pkey_tables

    async def write_twice(context, ports, current, expected):
        interim = expected.copy()
        interim[ports] = (0xFFFF,)
        await write_tables(context, ports, current, interim)
        return await write_tables(context, ports, interim, expected)

    monkeypatch.setattr(programmer, "write_pkey_tables", write_twice)


def forget_known_links(monkeypatch):
    async def skip_saving(_):
        pass

    monkeypatch.setattr(fault_history.FaultHistory, "save", skip_saving)


def forget_alarm_start_times(monkeypatch):
    monkeypatch.setattr(fault_history.FaultHistory, "_save_faults", lambda _: None)


def return_unencodable_status(monkeypatch):
    monkeypatch.setattr(status, "build_drain_records", lambda topology_view, drains: [object() for _ in drains])


@pytest.mark.parametrize(
    ("inject_bug", "profile", "symptom"),
    [
        (write_in_any_order, DEVICE_FAULTS, "loop"),
        (forget_lids_in_use, DEVICE_FAULTS, "LID"),
        (ignore_other_masters, DEVICE_FAULTS, "master"),
        (skip_pkey_enforcement, DEVICE_FAULTS, "P_Keys"),
        (skip_repairs, DEVICE_FAULTS, "unreachable"),
        (ignore_standby_changes, DIVERGENCE, "Access widened"),
        (acknowledge_without_saving, DIVERGENCE, "Acknowledged change lost"),
        (hide_conflicts, DIVERGENCE, "Acknowledged change lost"),
        (overwrite_pkeys_when_stale, DIVERGENCE, "Access widened"),
        (open_default_partition_briefly, DIVERGENCE, "Access widened"),
        (forget_known_links, FAULTS_AND_OPERATIONS, "missing alarm"),
        (forget_alarm_start_times, FAULTS_AND_OPERATIONS, "start time"),
        (return_unencodable_status, FAULTS_AND_OPERATIONS, "answers 500"),
    ],
)
def test_injected_bug_fails_an_oracle(monkeypatch, inject_bug, profile, symptom):
    """Any exception other than AssertionError fails the test: a crash is no proof that an oracle works."""
    inject_bug(monkeypatch)
    for seed in range(200):
        try:
            run_seed(seed, profile=profile)
        except AssertionError as error:
            if symptom in str(error):
                return
    pytest.fail(f"No seed below 200 failed with {symptom!r}")
