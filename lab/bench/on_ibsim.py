"""Black-box benchmarks of ibweave and OpenSM on ibsim, run sequentially."""

import itertools
import json
import random
import signal
import socket
import sys
import time
from pathlib import Path
from statistics import median

import numpy as np

from ibweave.api.client import ApiClient
from ibweave.fabric.source import load_fabric
from ibweave.wire.smp import SmpAttribute
from lab.bench.results_table import Measurements, ResultsTable, measure_seconds, run_ibweave, write_topology_file
from lab.harness import Lab
from lab.process import SmProcess

TIMEOUT_S = 300
QUERY_COUNT = 50_000
LINK_FAILURE_COUNT = 5
IDLE_S = 60
QUANTILES = {"median": 0.5, "99th percentile": 0.99, "slowest": 1}
OPENSM_TUNED_FLAGS = ("-R", "ftree", "-n", "32")
SMP_RATE_SCRIPT = "from lab.readback import Port; print(Port().measure_smp_rate())"
SAQUERY_ARGUMENTS = {
    "ClassPortInfo": ["-c"],
    "all NodeRecords": ["NR"],
    "PortInfoRecords of a LID": ["PIR", "{host}"],
    "all LinkRecords": ["LR"],
    "all SwitchInfoRecords": ["SWIR"],
    "LFTRecords of a switch": ["LFTR", "{switch}"],
    "MFTRecords of a switch": ["MFTR", "{switch}"],
    "SMInfoRecords": ["SMIR"],
    "P_KeyTableRecords of a LID": ["--smkey", "1", "PKTR", "{host}"],
    "SL2VLRecords of a LID": ["SL2VL", "{host}"],
    "VLArbitrationRecords of a LID": ["VLAR", "{host}"],
    "GUIDInfoRecords of a LID": ["GIR", "{host}"],
    "PathRecords from a LID": ["-p", "--slid", "{host}"],
    "MCMemberRecords": ["MCMR"],
    "ServiceRecords": ["SR"],
    "InformInfoRecords": ["IIR"],
}


def compare_with_opensm(title: str, measure, fabric: str, directory: Path, with_opensm: bool) -> ResultsTable:
    table = ResultsTable(title)
    topology = write_topology_file(fabric, directory)
    for name in ("ibweave", "OpenSM") if with_opensm else ("ibweave",):
        with Lab(topology, directory / name, timeout_s=TIMEOUT_S) as lab:

            def start_sm(*flags: str, lab: Lab = lab, name: str = name, **options) -> SmProcess:
                if name == "ibweave":
                    return lab.start_ibweave(*flags, **options)
                return lab.start_opensm(*OPENSM_TUNED_FLAGS, "-A", *flags, **options)

            table.columns[name] = measure(lab, start_sm, name == "ibweave")
    return table


def measure_lifecycle(lab: Lab, start_sm, is_ibweave: bool) -> Measurements:
    """Measure bring-up, SA queries, commands, link failures, a reload and a restart."""
    sm = start_sm()
    measurements: Measurements = {
        "bring-up, s": _measure_bring_up(sm),
        "SMPs": sm.mad_counts.count_smps(),
        "peak MB": sm.get_peak_mb(),
    }
    sm.wait_until_idle()
    check_result = lab.check_fabric()
    measurements |= {
        "fabric check": ", ".join(check_result.faults) or "clean",
        "bisection": check_result.bisection or "",
    }
    measurements["baseline SMP rate, per s"] = float(lab.run(sys.executable, "-c", SMP_RATE_SCRIPT).stdout)
    measurements |= _measure_sa_queries(lab, sm)
    if is_ibweave:
        measurements |= _measure_commands(lab, sm)
    if lab.switches:
        measurements |= _measure_link_failures(lab, sm)
    (sm.directory / "partitions.conf").write_text("Default=0x7fff, ipoib: ALL=full; extra=5: ALL_CAS=full;\n")
    measurements["reload of partitions, s"] = _measure_until_last_pkey_set(sm, lambda: sm.send_signal(signal.SIGHUP))
    sm.stop()
    sm = start_sm(directory=sm.directory)
    return measurements | {
        "restart, s": _measure_bring_up(sm),
        "restart, blocks written": sm.mad_counts.count_lft_sets(),
    }


def measure_failover(lab: Lab, start_sm, is_ibweave: bool) -> Measurements:
    """OpenSM waits for its polling timeout after either signal, so it is measured only once."""
    measurements: Measurements = {}
    master = start_sm("-p", "9")
    master.wait_for_line("SUBNET UP")
    signal_numbers = (signal.SIGTERM, signal.SIGKILL) if is_ibweave else (signal.SIGTERM,)
    for failover_number, signal_number in enumerate(signal_numbers, 1):
        standby = start_sm("-p", str(9 - failover_number), host=lab.hosts[-failover_number])
        standby.wait_for_line("Entering STANDBY")
        standby.wait_until_idle()
        master.send_signal(signal_number)
        measurements[f"{signal_number.name} to SUBNET UP, s"] = measure_seconds(
            lambda standby=standby: standby.wait_for_line("SUBNET UP")
        )
        master = standby
    return measurements


def measure_reroute(lab: Lab, start_sm, is_ibweave: bool) -> Measurements:
    """Measure PathRecord latency from a change of routing engine until the last LFT Set."""
    sm = start_sm()
    sm.wait_for_line("SUBNET UP")
    sm.wait_until_idle()
    client = lab.start(sys.executable, "-m", "lab.sa_latency_client")
    client.wait_for_line("querying")
    with (sm.directory / "opensm.conf").open("a") as config:
        config.write("routing_engine updn\n")
    start_time = time.monotonic()
    lft_set_count = sm.mad_counts.count_lft_sets()
    sm.send_signal(signal.SIGHUP)
    sm.wait_until(lambda: sm.mad_counts.count_lft_sets() > lft_set_count, "LFT Set")
    end_time = sm.wait_until_idle()
    client.stop()
    samples = json.loads(client.wait_for_line(r"^\[\["))
    latencies_ms = np.array([latency for send_time, latency in samples if start_time <= send_time <= end_time]) * 1000
    return {
        "reroute, s": end_time - start_time,
        "blocks written": sm.mad_counts.count_lft_sets() - lft_set_count,
        "queries": len(latencies_ms),
        "failed": int(np.isinf(latencies_ms).sum()),
        "answered within 20 ms, %": (latencies_ms <= 20).mean() * 100,
        **{f"{name}, ms": np.quantile(latencies_ms, q, method="higher") for name, q in QUANTILES.items()},
    }


def measure_idle_cpu(lab: Lab, start_sm, is_ibweave: bool) -> Measurements:
    """Measure idle CPU usage. OpenSM's PerfMgr is disabled by default."""
    measurements: Measurements = {}
    for with_perfmgr in (False, True) if is_ibweave else (False,):
        sm = start_sm(config=f"perfmgr {str(with_perfmgr).upper()}")
        sm.wait_for_line("SUBNET UP")
        time.sleep(IDLE_S if with_perfmgr else 5)  # the first PerfMgr sweep runs faster than later ones
        cpu_s = sm.get_cpu_s()
        time.sleep(IDLE_S)
        label = "idle, reading counters" if with_perfmgr else "idle"
        measurements[f"{label}, % of a core"] = (sm.get_cpu_s() - cpu_s) / IDLE_S * 100
        sm.stop()
    return measurements


def _measure_bring_up(sm: SmProcess) -> float:
    sm.wait_for_line("SUBNET UP")
    return time.monotonic() - sm.start_time


def _measure_until_last_pkey_set(sm: SmProcess, action) -> float:
    start_time = time.monotonic()
    set_count = sm.mad_counts.count_smps(SmpAttribute.PKEY_TABLE, sets=True)
    action()
    sm.wait_until(lambda: sm.mad_counts.count_smps(SmpAttribute.PKEY_TABLE, sets=True) > set_count, "P_Key Set")
    last_set_time = time.monotonic()
    while time.monotonic() < last_set_time + 1:
        if set_count != (set_count := sm.mad_counts.count_smps(SmpAttribute.PKEY_TABLE, sets=True)):
            last_set_time = time.monotonic()
        time.sleep(0.005)
    sm.wait_until_idle()
    return last_set_time - start_time


def _measure_sa_queries(lab: Lab, sm: SmProcess) -> Measurements:
    measurements: Measurements = {}
    for address_type in ("GID", "LID"):
        result = lab.measure_path_queries(QUERY_COUNT, by_lid=address_type == "LID", sm=sm)
        measurements[f"paths by {address_type}, µs each"] = (
            1e6 / result["paths_per_s"] if not result["paths_failed"] else "failed"
        )
        measurements[f"paths by {address_type}, CPU µs each"] = result["manager_cpu_s"] / QUERY_COUNT * 1e6
    if lab.switches:
        lids = {"host": _query_port_info_field(lab, "0", "Lid"), "switch": _query_port_info_field(lab, "0,1", "Lid")}
        for name, arguments in SAQUERY_ARGUMENTS.items():
            command = ["saquery", "-t", "20000", *(argument.format(**lids) for argument in arguments)]
            measurements[f"saquery, {name}, ms"] = measure_seconds(lambda command=command: lab.run(*command), 3) * 1000
    return measurements


def _query_port_info_field(lab: Lab, route: str, field: str) -> str:
    return lab.run("smpquery", "-D", "portinfo", route, "0").stdout.partition(f"\n{field}:")[2].split()[0].strip(".")


def _measure_commands(lab: Lab, sm: SmProcess) -> Measurements:
    socket_flags = ("--socket", sm.directory / "api.sock")
    guid = lab.run("ibstat", "-p").stdout.split()[0]
    sm_lid = _query_port_info_field(lab, "0", "SMLid")
    commands = [
        ["status"],
        ["nodes"],
        ["links"],
        ["path", guid, sm_lid],
        ["top"],
        ["export", "ibnetdiscover"],
        ["sweep"],
    ]
    measurements: Measurements = {
        f"ibweave {arguments[0]}, s": measure_seconds(
            lambda arguments=arguments: run_ibweave(*arguments, *socket_flags), 3
        )
        for arguments in commands
    }
    measurements["GET /metrics, s"] = measure_seconds(lambda: _send_http_get(socket_flags[1], "/metrics"), 3)
    measurements["GET /v1/map, s"] = measure_seconds(lambda: _send_http_get(socket_flags[1], "/v1/map"), 3)
    pkeys = map(hex, itertools.count(0x70))
    client = ApiClient(socket_flags[1])

    def add_partition() -> None:
        client.post(f"/v1/partitions/{next(pkeys)}/add", members=[guid])

    measurements["first partition, which has every switch enforce, s"] = measure_seconds(add_partition)
    return measurements | {"a partition change for one host, s": measure_seconds(add_partition, 5)}


def _send_http_get(path: Path, resource: str) -> None:
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(str(path))
        connection.sendall(f"GET {resource} HTTP/1.0\r\nHost: localhost\r\n\r\n".encode())
        if b" 200 " not in connection.makefile("rb").read()[:20]:
            raise SystemExit(f"GET {resource} did not return status 200")


def _measure_link_failures(lab: Lab, sm: SmProcess) -> Measurements:
    """Measure repairs of ISLs whose switches both have several other ISLs, so that the fabric stays connected."""
    fabric = load_fabric(str(lab.topology))
    rng = random.Random(1)
    costs = []
    for _ in range(LINK_FAILURE_COUNT):
        isl_ports = fabric.get_linked_ports()
        isl_ports = isl_ports[fabric.is_switch_port(isl_ports) & fabric.is_switch_port(fabric.peer[isl_ports])]
        degrees = np.bincount(fabric.port_node[isl_ports], minlength=fabric.node_count)[fabric.port_node]
        if not len(isl_ports := isl_ports[(degrees[isl_ports] > 2) & (degrees[fabric.peer[isl_ports]] > 2)]):
            break
        port = int(rng.choice(isl_ports))
        fabric.disconnect_ports(np.array([port]))
        sm.wait_until_idle()
        start_time = time.monotonic()
        smp_count = sm.mad_counts.count_smps()
        lft_set_count = sm.mad_counts.count_lft_sets()
        lab.unlink(f"S-{fabric.node_guid[fabric.port_node[port]]:016x}", int(fabric.port_number[port]))
        last_lft_set_time = sm.wait_until_idle()
        if sm.mad_counts.count_lft_sets() > lft_set_count:
            costs.append((last_lft_set_time - start_time, sm.mad_counts.count_smps() - smp_count))
    if not costs:
        return {}
    check_result = lab.check_fabric()
    measurements: Measurements = dict(
        zip(("link failure, s", "link failure, SMPs"), map(median, zip(*costs, strict=True)), strict=True)
    )
    return measurements | {"fabric check after the link failures": ", ".join(check_result.faults) or "clean"}
