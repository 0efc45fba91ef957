"""Benchmarks of job-aware routing."""

import gc
import random
import resource
import sys
import time
from collections import defaultdict
from statistics import mean

from ibweave.config.configuration import Configuration
from ibweave.fabric.model import Fabric
from ibweave.fabric.source import load_fabric
from ibweave.routing.api import plan_routes
from ibweave.routing.jobs.job import Job, Pattern
from ibweave.routing.jobs.tuning import plan_jobs
from ibweave.sim.clock import run_virtual
from lab.bench.results_table import Measurements, ResultsTable
from tests.support.subnet import Subnet

JOB_SIZES = (8, 16, 32, 64)
PATTERNS = (Pattern.RING, Pattern.ALL_TO_ALL, Pattern.DEFAULT)


def find_compute_hosts(fabric: Fabric) -> dict[str, tuple[int, ...]]:
    """Return the port GUIDs by host name, of the hosts with the rail count that accounts for the most ports."""
    rails = defaultdict(list)
    descriptions = {port: fabric.description[fabric.port_node[port]].tobytes() for port in fabric.get_ca_ports()}
    for port in sorted(descriptions, key=descriptions.get):
        rails[descriptions[port].rstrip(b"\0").decode().partition(" ")[0]].append(int(fabric.port_guid[port]))
    rail_counts = [len(guids) for guids in rails.values() if len(guids) <= 16]
    rail_count = max(set(rail_counts), key=lambda count: count * rail_counts.count(count))
    return {name: tuple(guids) for name, guids in rails.items() if len(guids) == rail_count}


def scatter_hosts(names: list[str], seed: int) -> list[list[str]]:
    """Split `names` into random jobs that fill the cluster."""
    generator = random.Random(seed)
    names = generator.sample(names, len(names))
    placements = []
    while sizes := [size for size in JOB_SIZES if size <= len(names)]:
        size = generator.choice(sizes)
        placements.append(names[:size])
        names = names[size:]
    return placements


def measure_shares(spec: str, seed: int = 1) -> ResultsTable:
    fabric = load_fabric(spec)
    routes = plan_routes(fabric, Configuration.from_options(), fabric.present)
    hosts = find_compute_hosts(fabric)
    placements = [tuple(hosts[name] for name in names) for names in scatter_hosts(list(hosts), seed)]
    plan_jobs(fabric, routes, [Job("compile", placements[0], Pattern.DEFAULT)])
    table = ResultsTable(f"{len(placements)} jobs, {spec}")
    for pattern in PATTERNS:
        start_time = time.process_time()
        plan = plan_jobs(fabric, routes, [Job(f"job{index}", ranks, pattern) for index, ranks in enumerate(placements)])
        before, after = ([job.share for job in shares.values()] for shares in (plan.shares_before, plan.shares_after))
        table.columns[pattern] = {
            "mean share before": mean(before),
            "mean share after": mean(after),
            "lowest share after": min(after),
            "jobs that lost": sum(new < old for old, new in zip(before, after, strict=True)),
            "entries changed": int((plan.routes.lfts != routes.lfts).sum()),
            "CPU s": time.process_time() - start_time,
        }
    return table


def measure_churn(spec: str, job_count: int = 1000) -> Measurements:
    """On the built-in simulator, replace the oldest of three running jobs `job_count` times."""

    async def run_measurement() -> Measurements:
        subnet = await Subnet.bring_up(spec)
        sm, status_publisher = subnet.master.sm, subnet.master.status_publisher
        fresh = status_publisher.current.snapshot
        hosts = set(find_compute_hosts(fresh.fabric).values())
        generator = random.Random(1)
        measurements: Measurements = {}
        for number in range(1, job_count + 1):
            running = sm.jobs[-2:]
            idle_hosts = sorted(hosts.difference(*(job.hosts for job in running)))
            ranks = tuple(generator.sample(idle_hosts, len(hosts) // 3))
            sm.set_jobs((*running, Job(f"job{number}", ranks, generator.choice(PATTERNS))))
            await status_publisher.wait_until(lambda: sm.jobs[-1].name in status_publisher.current.snapshot.job_shares)
            if number in (job_count // 5, job_count):
                gc.collect()
                measurements[f"objects after {number:,}"] = sys.getallocatedblocks()
                measurements[f"peak MB after {number:,}"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        sm.set_jobs(())
        await subnet.wait_until_idle(1)
        changed_count = int((status_publisher.current.snapshot.routes.lfts != fresh.routes.lfts).sum())
        return measurements | {
            "entries that differ from fresh routes": changed_count,
            "fabric check": "; ".join(subnet.check_invariants()) or "clean",
        }

    return run_virtual(run_measurement())
