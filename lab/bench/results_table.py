"""Collects measurements, and formats them as a Markdown table."""

import subprocess
import time
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median

from lab.harness import IBWEAVE

Measurements = dict[str, float | str]


@dataclass
class ResultsTable:
    title: str
    columns: dict[str, Measurements] = field(default_factory=dict)

    def format_markdown(self) -> str:
        row_names = list(dict.fromkeys(name for measurements in self.columns.values() for name in measurements))
        has_ratios = list(self.columns) == ["ibweave", "OpenSM"]
        header = [self.title, *self.columns]
        if has_ratios:
            header.append("OpenSM / ibweave")
        lines = [header, ["---"] * len(header)]
        for row_name in row_names:
            values = [measurements.get(row_name, "") for measurements in self.columns.values()]
            cells = [row_name, *map(_format_value, values)]
            if has_ratios:
                is_comparable = all(isinstance(value, int | float) and value for value in values)
                cells.append(_format_value(values[1] / values[0]) if is_comparable else "")
            lines.append(cells)
        return "\n".join(f"| {' | '.join(line)} |" for line in lines) + "\n"


def _format_value(value: float | str) -> str:
    return value if isinstance(value, str) else f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def measure_seconds(action, runs: int = 1) -> float:
    """Return the median wall time of `runs` calls of `action`."""
    durations_s = []
    for _ in range(runs):
        start = time.monotonic()
        action()
        durations_s.append(time.monotonic() - start)
    return median(durations_s)


def run_ibweave(*arguments: str | Path, **options) -> str:
    """Run ibweave and return its output. Exit status 1 only reports findings, so it is not a failure."""
    result = subprocess.run([IBWEAVE, *arguments], capture_output=True, text=True, **options)
    if result.returncode > 1 or result.stderr.startswith(("Error", "Traceback")):
        raise SystemExit(result.stderr)
    return result.stdout


def write_topology_file(fabric: str, directory: Path) -> Path:
    if Path(fabric).is_file():
        return Path(fabric)
    (path := directory / "fabric.net").write_text(run_ibweave("sim", "--print", fabric))
    return path
