"""Scattered jobs of one rail, and their shares as traced in plain Python. All links count as having one rate."""

import itertools
import random
from collections import Counter

from ibweave.routing.jobs.job import Job, Pattern


def create_jobs(fabric, sizes, pattern, seed=1):
    guids = fabric.port_guid[fabric.get_ca_ports()].tolist()
    random.Random(seed).shuffle(guids)
    return tuple(
        Job(f"job{index}", tuple((guids.pop(),) for _ in range(size)), pattern) for index, size in enumerate(sizes)
    )


def find_job_ports(fabric, job):
    port_by_guid = {int(fabric.port_guid[port]): port for port in fabric.get_ca_ports()}
    return [port_by_guid[guid] for (guid,) in job.hosts]


def get_job_lids(fabric, jobs):
    return [int(fabric.lid[port]) for job in jobs for port in find_job_ports(fabric, job)]


def trace_shares(fabric, lfts, jobs):
    loads = []
    for job in jobs:
        ports = find_job_ports(fabric, job)
        if job.pattern is Pattern.RING:
            pairs, rate = itertools.pairwise([*ports, ports[0]]), 1
        else:
            pairs, rate = itertools.permutations(ports, 2), 1 / max(len(ports) - 1, 1)
        loads.append(Counter())
        for source, destination in pairs:
            in_port = fabric.peer[source]
            while in_port != destination:
                node = fabric.port_node[in_port]
                out_port = fabric.first_port[node] + lfts[fabric.lid[destination], fabric.switch_index[node]]
                in_port = fabric.peer[out_port]
                if in_port != destination:
                    loads[-1][out_port] += rate
    total = sum(loads, Counter())
    return [round(1 / max([1, *(total[port] for port in load)]), 6) for load in loads]
