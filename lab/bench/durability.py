"""On ibsim: membership changes near the limit with a standby SM, and SIGKILL of the master during the changes."""

import itertools
import threading
import time
from contextlib import suppress
from pathlib import Path
from statistics import median

from ibweave.api.client import ApiClient
from ibweave.util.errors import OperatorError
from lab.bench.results_table import Measurements, ResultsTable, write_topology_file
from lab.etcd import EtcdCluster
from lab.harness import Lab
from lab.process import SmProcess
from lab.reference_tools import get_reference_tools

MEMBERSHIP_COUNT = 99_000  # the measured changes add at most the remainder of the limit
MEMBERS_PER_REQUEST = 10_000
FIRST_GUID = 0x0200_0000_0000_0000


def _connect_client(sm: SmProcess) -> ApiClient:
    return ApiClient(sm.wait_until(lambda: next(sm.directory.glob("*.sock"), None), "socket"))


def _fill_tenants(client: ApiClient, tenant_count: int) -> None:
    member_count = MEMBERSHIP_COUNT // tenant_count
    for index in range(tenant_count):
        guids = (f"{FIRST_GUID + index * member_count + offset:016x}" for offset in range(member_count))
        for members in itertools.batched(guids, MEMBERS_PER_REQUEST, strict=False):
            client.post(f"/v1/partitions/{index + 1:#x}/add", members=members)


def measure_durability(
    fabric: str, directory: Path, tenant_count: int = 10, change_count: int = 30, flags: tuple[str, ...] = ()
) -> Measurements:
    with Lab(write_topology_file(fabric, directory), directory, timeout_s=180) as lab:
        master = lab.start_ibweave("-p", "10", *flags)
        master.wait_for_line("SUBNET UP")
        standby = lab.start_ibweave("-p", "5", *flags, host=lab.hosts[-1])
        standby.wait_for_line("STANDBY")
        client, standby_client = _connect_client(master), _connect_client(standby)
        _fill_tenants(client, tenant_count)
        master.wait_until(lambda: client.get("/v1/status")["copies"]["count"] >= 2, "second copy")
        acknowledged = set()
        latencies_s = []
        copy_counts = []

        def add_members_until_error() -> None:
            with suppress(OperatorError):
                for offset in range(1000):
                    guid, start = f"{FIRST_GUID + MEMBERSHIP_COUNT + offset:#018x}", time.monotonic()
                    reply = client.post("/v1/partitions/0x1/add", members=[guid])
                    latencies_s.append(time.monotonic() - start)
                    copy_counts.append(reply["copies"]["count"])
                    acknowledged.add(guid)

        start_cpu_s = master.get_cpu_s()
        writer = threading.Thread(target=add_members_until_error)
        writer.start()
        master.wait_until(lambda: len(acknowledged) >= change_count, "acknowledgements")
        cpu_s = master.get_cpu_s() - start_cpu_s
        peak_mb = master.get_peak_mb()
        master.kill()
        writer.join()
        standby.wait_for_line("SUBNET UP")
        retained_guids = {member["guid"] for member in standby_client.get("/v1/partitions/0x1")["members"]}
        return {
            "memberships after the takeover": sum(
                len(partition["members"]) for partition in standby_client.get("/v1/partitions")
            ),
            "acknowledged changes": len(acknowledged),
            "acknowledged with one copy": copy_counts.count(1),
            "lost changes": len(acknowledged - retained_guids),
            "acknowledgement, median s": median(latencies_s),
            "acknowledgement, maximum s": max(latencies_s),
            "master CPU per change, s": cpu_s / change_count,
            "master peak MB": peak_mb,
        }


def compare_tenant_counts(fabric: str, directory: Path) -> ResultsTable:
    table = ResultsTable(fabric)
    for tenant_count in 100, 1:
        (lab_directory := directory / str(tenant_count)).mkdir()
        table.columns[f"tenants: {tenant_count}"] = measure_durability(fabric, lab_directory, tenant_count)
    with EtcdCluster(get_reference_tools().etcd, directory / "etcd") as etcd:
        (lab_directory := directory / "with-etcd").mkdir()
        table.columns["tenants: 100, etcd"] = measure_durability(
            fabric, lab_directory, 100, flags=("--store", etcd.url)
        )
    return table
