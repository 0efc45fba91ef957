"""python3 dev.py bench [CASE...] [--fabric FABRIC]...

With no CASE, all of them run, which takes about half an hour. Run nothing else meanwhile.
"""

import argparse
import compileall
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from lab.bench import durability, jobs, offline, on_ibsim, rebalancing, relay_queues, simulated, tenants, topology_files
from lab.bench.results_table import ResultsTable, run_ibweave
from lab.harness import ROOT

SMALL, LARGE, HUGE = "fattree2 36", "fattree3 36", "fattree3 54"
IRREGULAR = "fattree3 20 cut=0.03 spine_hosts=1 seed=7"

Case = Callable[[str, Path, bool], ResultsTable]


def create_comparison_case(measure) -> Case:
    return lambda fabric, directory, with_opensm: on_ibsim.compare_with_opensm(
        fabric, measure, fabric, directory, with_opensm
    )


def create_isolated_case(measure) -> Case:
    """Run `measure` in a separate process, so that its peak memory is measured in isolation."""

    def run_case(fabric: str, *_) -> ResultsTable:
        with ProcessPoolExecutor(1) as pool:
            return ResultsTable(fabric, {"ibweave": pool.submit(measure, fabric).result()})

    return run_case


CASES: dict[str, tuple[Case, tuple[str, ...]]] = {
    "life": (create_comparison_case(on_ibsim.measure_lifecycle), ("pair", SMALL, IRREGULAR, LARGE)),
    "failover": (create_comparison_case(on_ibsim.measure_failover), (SMALL,)),
    "reroute": (
        lambda fabric, directory, _: create_comparison_case(on_ibsim.measure_reroute)(fabric, directory, False),
        (LARGE,),
    ),
    "idle": (create_comparison_case(on_ibsim.measure_idle_cpu), (LARGE,)),
    "modelled": (create_isolated_case(simulated.measure_modelled_times), (SMALL, LARGE, HUGE)),
    "rebalancing": (create_isolated_case(rebalancing.measure_rebalancing), ("fattree3 24", "torus 8 8 8 4")),
    "relays": (create_isolated_case(relay_queues.measure_relay_queues), ("fattree2 12",)),
    "joins": (create_isolated_case(simulated.measure_joins), (LARGE,)),
    "tenants": (create_isolated_case(tenants.measure_tenant_changes), ("fattree3 24",)),
    "durability": (lambda fabric, directory, _: durability.compare_tenant_counts(fabric, directory), (SMALL,)),
    "endurance": (create_isolated_case(simulated.measure_endurance), ("fattree2 6",)),
    "jobs": (
        lambda fabric, *_: jobs.measure_shares(fabric),
        ("rails 8 16 8", "rails 8 16 8 8", "fattree3 12 cut=0.05", "dragonfly 8 4 4"),
    ),
    "job-churn": (create_isolated_case(jobs.measure_churn), ("fattree2 6",)),
    "engines": (lambda fabric, *_: offline.measure_engines(fabric), (IRREGULAR, "dragonfly 8 4 4")),
    "readers": (lambda fabric, *_: topology_files.measure_readers(fabric), ("fattree3 26", "fattree3 56")),
    "starts": (
        lambda _, directory, __: ResultsTable("command", {"ibweave": offline.measure_startup(directory)}),
        ("",),
    ),
    "doctor": (
        lambda _, directory, __: ResultsTable("command", {"ibweave": offline.measure_log_analyzer(directory)}),
        ("",),
    ),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--fabric", action="append", help="a shape or a topology file, instead of the case's default")
    parser.add_argument("--no-opensm", action="store_true")
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - CASES.keys():
        parser.error(f"unknown case: {', '.join(unknown)}")
    compileall.compile_dir(ROOT / "src", quiet=1)  # as an installation does
    run_ibweave("plan", "fattree3 4 cut=0.1")  # compiles the Numba kernels, as a first start does
    for name in arguments.cases or CASES:
        run_case, fabrics = CASES[name]
        print(f"## {name}\n")
        for fabric in arguments.fabric if arguments.fabric and any(fabrics) else fabrics:
            with tempfile.TemporaryDirectory() as directory:
                print(run_case(fabric, Path(directory), not arguments.no_opensm).format_markdown(), flush=True)
