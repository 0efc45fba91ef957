"""Runs a range of seeds, or replays one."""

import argparse
import gc
import sys
import traceback

from ibweave.wire.mad import Method
from ibweave.wire.smp import SmpAttribute
from tests.support.faults.scenario import Trace, run_seed

GC_THRESHOLD = 100_000  # allocations; about one collection per seed


def format_smp_counts(smp_counts):
    names = {attribute.value: attribute.name for attribute in SmpAttribute}
    return " ".join(
        f"{Method(method).name}:{names.get(attribute, hex(attribute))}={count}"
        for (method, attribute), count in sorted(smp_counts.items())
    )


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.support.faults", description=__doc__)
    parser.add_argument("first", type=int, help="the first seed")
    parser.add_argument("end", type=int, nargs="?", help="one past the last seed; omit it to replay `first`")
    parser.add_argument("--smp-counts", action="store_true", help="print each seed's SMPs by method and attribute")
    arguments = parser.parse_args()
    is_replay = arguments.end is None
    seeds = range(arguments.first, arguments.first + 1 if is_replay else arguments.end)
    gc.set_threshold(GC_THRESHOLD)
    failure_count = 0
    for seed in seeds:
        trace = Trace()
        try:
            run_seed(seed, trace)
        except Exception as error:
            failure_count += 1
            print(traceback.format_exc() if is_replay else f"Seed {seed}: {error!r:.300}", flush=True)
        if is_replay:
            print(*trace.format_lines(), sep="\n")
        if arguments.smp_counts:
            print(f"Seed {seed} SMPs: total={trace.smp_counts.total()} {format_smp_counts(trace.smp_counts)}")
    print(f"{len(seeds) - failure_count} passed, {failure_count} failed")
    return bool(failure_count)


if __name__ == "__main__":
    sys.exit(main())
