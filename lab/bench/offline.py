"""Benchmarks of the commands that need no fabric."""

import json
import os
from pathlib import Path

from ibweave.config.value_parsers import ENGINES
from lab.bench.results_table import Measurements, ResultsTable, measure_seconds, run_ibweave, write_topology_file
from lab.harness import Lab

LOG_MB = 300


def measure_startup(directory: Path) -> Measurements:
    cold_cache_env = os.environ | {"NUMBA_CACHE_DIR": str(directory / "kernels")}
    (config := directory / "opensm.conf").write_text("lmc 1\nqos TRUE\n")
    (partitions := directory / "partitions.conf").write_text("Default=0x7fff, ipoib: ALL=full; a=1: ALL_CAS;\n")
    return {
        "--help, s": measure_seconds(lambda: run_ibweave("--help"), 5),
        "check, s": measure_seconds(lambda: run_ibweave("check", "-F", config, "-P", partitions), 5),
        "run -o --sim, 648 hosts, first start, s": measure_seconds(
            lambda: run_ibweave("run", "-o", "--sim", "fattree2 36", env=cold_cache_env)
        ),
        "run -o --sim, 648 hosts, s": measure_seconds(
            lambda: run_ibweave("run", "-o", "--sim", "fattree2 36", env=cold_cache_env), 3
        ),
    }


def measure_engines(fabric: str) -> ResultsTable:
    """Time the whole of `ibweave plan -R ENGINE`, including verification."""
    table = ResultsTable(f"plan, {fabric}", {"s": {}, "bisection": {}, "routed by": {}})
    for engine in sorted(set(ENGINES) - {"file", "torus-2QoS", "no_fallback"}):
        run_ibweave("plan", "fattree2 4", "-R", engine)  # excludes JIT compilation from the timing
        report: dict = {}
        table.columns["s"][engine] = measure_seconds(
            lambda e=engine, r=report: r.update(json.loads(run_ibweave("plan", fabric, "-R", e, "--json")))
        )
        table.columns["bisection"][engine], table.columns["routed by"][engine] = report["bisection"], report["engine"]
    return table


def measure_log_analyzer(directory: Path) -> Measurements:
    """Measure `ibweave doctor` on a real `opensm -V` log, repeated to LOG_MB."""
    with Lab(write_topology_file("fattree2 18", directory), directory / "lab") as lab:
        sm = lab.start_opensm("-V")
        sm.wait_for_line("SUBNET UP")
        sm.stop()
    text = sm.log_path.read_bytes()
    with (log := directory / "big.log").open("wb") as file:
        while file.tell() < LOG_MB << 20:
            file.write(text)
    return {"doctor, MB/s": log.stat().st_size / 1e6 / measure_seconds(lambda: run_ibweave("doctor", "--json", log))}
