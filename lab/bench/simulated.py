"""On the built-in simulator: modelled hardware times, a burst of multicast joins, and memory use over many faults."""

import asyncio
import gc
import random
import resource
import sys
import time

import numpy as np

from ibweave.config.partitions import StaticGroup
from ibweave.daemon.jit_preload import tune_garbage_collector
from ibweave.ipoib.sa_client import SaClient, build_join_query
from ibweave.sim.clock import run_virtual
from ibweave.sim.timing import Timing
from ibweave.wire.sa import MCMemberRecord
from ibweave.wire.smp import LINK_LOCAL_PREFIX
from lab.bench.results_table import Measurements
from tests.support.subnet import Subnet

HARDWARE_TIMING = Timing(directed_hop_s=20e-6, service_s=100e-6)
IPV4, IPV6 = 0xFF12_401B_FFFF << 80, 0xFF12_601B_FFFF << 80


def get_isl_ports(subnet: Subnet) -> list[int]:
    fabric = subnet.sim.fabric
    ports = fabric.get_linked_ports()
    return ports[fabric.is_switch_port(ports) & fabric.is_switch_port(fabric.peer[ports])].tolist()


async def _start_subnet(fabric: str, **options) -> Subnet:
    subnet = Subnet(fabric, **options)
    await subnet.start_sm(perfmgr=False).service.wait_for_first_report()
    return subnet


def measure_modelled_times(fabric: str) -> Measurements:
    """Virtual time covers links and devices; the SM's own CPU time is in the wall times."""

    async def run_measurement() -> Measurements:
        clock = asyncio.get_running_loop().time
        wall_start = time.monotonic()
        subnet = await _start_subnet(fabric, timing=HARDWARE_TIMING)
        master = subnet.master
        measurements: Measurements = {
            "outcome": master.status_publisher.current.format_summary(),
            "LIDs": len(master.status_publisher.current.snapshot.fabric.get_end_ports()),
            "SMPs": master.sm.smp_counters.requests,
            "bring-up, modelled s": clock(),
            "bring-up, wall s with the simulator": time.monotonic() - wall_start,
        }
        costs = []
        for port in random.Random(1).sample(get_isl_ports(subnet), 5):
            repairs = master.status_publisher.current.repair_count
            smp_count = master.sm.smp_counters.requests
            virtual_start = clock()
            wall_start = time.monotonic()
            subnet.sim.cut(port)
            await master.status_publisher.wait_until(
                lambda repairs=repairs: master.status_publisher.current.repair_count > repairs
            )
            costs.append(
                (
                    master.sm.smp_counters.requests - smp_count,
                    (clock() - virtual_start) * 1000,
                    (time.monotonic() - wall_start) * 1000,
                )
            )
        names = ("link failure, SMPs", "link failure, modelled ms", "link failure, wall ms with the simulator")
        peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        return (
            measurements
            | dict(zip(names, np.median(costs, axis=0), strict=True))
            | {"peak MB with the simulator": peak_mb}
        )

    return run_virtual(run_measurement())


def measure_joins(fabric: str) -> Measurements:
    """Every CA joins the groups that Linux's IPoIB joins: broadcast, all-hosts, all-nodes and solicited-node."""

    async def join_groups(subnet: Subnet, port: int) -> None:
        guid = int(subnet.sim.fabric.port_guid[port])
        client = SaClient(subnet.sim.attach(port), subnet.get_port_info(port).sm_lid)
        gid = LINK_LOCAL_PREFIX << 64 | guid
        group_parameters = None
        for mgid in (
            StaticGroup.create_broadcast(0x7FFF).mgid,
            IPV4 | 1,
            IPV6 | 1,
            IPV6 | 0x1FF00_0000 | guid & 0xFFFFFF,
        ):
            (record,) = (
                await client.send_query(build_join_query(mgid, gid, 0xFFFF, template=group_parameters))
            ).records
            group_parameters = group_parameters or MCMemberRecord(record)

    async def run_measurement() -> Measurements:
        subnet = await _start_subnet(fabric)
        ca_ports = subnet.sim.fabric.get_ca_ports().tolist()
        tune_garbage_collector()  # as the daemon does
        wall_start = time.monotonic()
        await asyncio.gather(*(join_groups(subnet, port) for port in ca_ports))
        await subnet.wait_until_idle(0.001)
        return {"hosts": len(ca_ports), "all joined and trees written, wall s": time.monotonic() - wall_start}

    return run_virtual(run_measurement())


def measure_endurance(fabric: str, cycles: int = 10_000) -> Measurements:
    """Measure live Python objects and resident memory over `cycles` link failures and node reboots."""

    def get_memory_usage() -> tuple[int, float]:
        gc.collect()
        return sys.getallocatedblocks(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024

    async def run_measurement() -> Measurements:
        subnet = await _start_subnet(fabric)
        rng = random.Random(1)
        sim = subnet.sim
        isl_ports = get_isl_ports(subnet)
        measurements = {}
        other_nodes = [node for node in range(sim.fabric.node_count) if node != sim.fabric.port_node[sim.fabric.origin]]
        for cycle in range(1, cycles + 1):
            if cycle % 2:
                sim.cut(port := rng.choice(isl_ports))
                await asyncio.sleep(0.1)
                sim.connect_link(port)
            else:
                sim.reboot(rng.choice(other_nodes), 0.1)
            await subnet.wait_until_idle(1.2)
            subnet.instances[0].log.clear()
            if cycle in (cycles // 5, cycles):
                measurements |= dict(
                    zip((f"objects after {cycle:,}", f"peak MB after {cycle:,}"), get_memory_usage(), strict=True)
                )
        await subnet.wait_until_idle(100)
        return measurements | {"fabric check": "; ".join(subnet.check_invariants()) or "clean"}

    return run_virtual(run_measurement())
