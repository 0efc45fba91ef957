"""Benchmark of the topology readers."""

import time
import tracemalloc

from ibweave.fabric.formats.parser import parse_topology
from ibweave.fabric.source import load_fabric
from lab.bench.results_table import ResultsTable
from lab.topology_formats import LINE_GENERATORS, format_fabric


def measure_readers(spec: str) -> ResultsTable:
    """Measure the CPU time and the peak memory, beyond the text, of parsing the fabric in each format."""
    fabric = load_fabric(spec)
    link_count = len(fabric.get_linked_ports()) // 2
    table = ResultsTable(f"{spec}, {link_count:,} links", {"file, MB": {}, "CPU, s": {}, "peak, MB": {}})
    for format_name in LINE_GENERATORS:
        text = format_fabric(fabric, format_name)
        table.columns["file, MB"][format_name] = len(text) / 1e6
        start_s = time.process_time()
        parsed = parse_topology(text, format_name)
        table.columns["CPU, s"][format_name] = time.process_time() - start_s
        assert len(parsed.get_linked_ports()) == 2 * link_count
        tracemalloc.start()
        parse_topology(text, format_name)
        table.columns["peak, MB"][format_name] = tracemalloc.get_traced_memory()[1] / 1e6
        tracemalloc.stop()
    return table
