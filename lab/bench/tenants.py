"""CPU time from a configuration change until the devices and the SA have it, for one of 100,000 memberships."""

import random
import statistics
import time
from dataclasses import replace

from ibweave.config.configuration import Configuration
from ibweave.config.partitions import Member, Membership, Partition, Partitions, StaticGroup
from ibweave.daemon.jit_preload import tune_garbage_collector
from ibweave.sim.clock import run_virtual
from ibweave.wire.smp import DEFAULT_PKEY
from lab.bench.results_table import Measurements
from tests.support.subnet import Subnet

MEMBERSHIP_COUNT = 100_000
CHANGE_COUNT = 6
ABSENT_GUID_BASE = 0xABCD << 48


def _build_tenant_rules(pkey: int, guids: list[int]) -> list[Partition]:
    members = tuple(Member(guid, Membership.FULL) for guid in guids)
    isolation = Partition("Default", DEFAULT_PKEY, tuple(map(Member, guids)))
    return [isolation, Partition(f"tenant{pkey}", pkey, members, (StaticGroup.create_broadcast(pkey),))]


async def _measure_changes(fabric: str, tenant_count: int, present_fraction: float) -> float:
    """Return the median CPU seconds per change, including the simulator."""
    subnet = Subnet(fabric)
    generator = random.Random(1)
    ca_guids = subnet.sim.fabric.port_guid[subnet.sim.fabric.get_ca_ports()].tolist()
    member_count = MEMBERSHIP_COUNT // tenant_count
    present_count = max(1, int(member_count * present_fraction))
    members = {
        pkey: generator.sample(ca_guids, present_count)
        + [ABSENT_GUID_BASE + generator.getrandbits(40) for _ in range(member_count - present_count)]
        for pkey in range(1, tenant_count + 1)
    }
    rules = {pkey: _build_tenant_rules(pkey, guids) for pkey, guids in members.items()}
    base = Configuration.from_options(perfmgr=False)

    def build_config() -> Configuration:
        tenant_rules = (rule for partitions in rules.values() for rule in partitions)
        return replace(base, partitions=Partitions((*base.partitions.rules, *tenant_rules)))

    master = subnet.start_sm(config=build_config())
    await master.service.wait_for_first_report()
    tune_garbage_collector()  # as the daemon does
    costs = []
    for change in range(CHANGE_COUNT):
        rules[1] = _build_tenant_rules(1, members[1][1 - change % 2 :])
        start = time.process_time()
        master.sm.set_config(build_config())
        await master.sm.wait_until_idle()
        costs.append(time.process_time() - start)
    subnet.raise_internal_errors()
    return statistics.median(costs)


def measure_tenant_changes(fabric: str) -> Measurements:
    return {
        f"{tenant_count:,} tenants, {fraction:.0%} of GUIDs present, CPU ms": 1000
        * run_virtual(_measure_changes(fabric, tenant_count, fraction))
        for tenant_count, fraction in ((1000, 1.0), (4096, 1.0), (1000, 0.05))
    }
