"""The Prometheus metrics endpoint.

A large fabric has over a million counters, nearly all zero. Every port exports its byte counts and the sum of its
link errors; any other counter is exported only once it is nonzero.

prometheus-client formats everything but the samples of ports and links. It sorts and escapes the six labels of each
sample again, at 10 µs a sample, and formats a family in one call: seconds at a time on a large fabric.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain
from typing import Any

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray
from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from ibweave.api.context import ApiContext
from ibweave.api.link_status import BATCH_SIZE, ERROR_COLUMNS, LINK_STATES, LinkStatus
from ibweave.api.routes.export import StreamedBody
from ibweave.api.routes.status import STATE_NAMES, get_version
from ibweave.fabric.model import pad_to_length
from ibweave.perfmgr.counter_table import COLUMN_BY_COUNTER
from ibweave.sa.statistics import LATENCY_BOUNDS_S, SaStatistics
from ibweave.sm.status import SmStatus
from ibweave.util.arrays import Ints
from ibweave.wire.pma import BYTES_PER_WORD
from ibweave.wire.sa import SaAttribute

MEDIA_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_RECORD_NAMES = {record.value: record.name.lower() for record in SaAttribute}


class MetricsQuery(Struct):
    ports: bool = True


def get_metrics(api_context: ApiContext, query: MetricsQuery) -> StreamedBody:
    """Return Prometheus metrics. `ports=false` omits the per-port and per-link series."""
    sm_status = api_context.status_publisher.current
    parts = [_format_sm_metrics(api_context, sm_status), _format_sa_metrics(api_context.service.sa.get_statistics())]
    if sm_status.snapshot:
        link_status = LinkStatus(api_context, sm_status)
        parts.append(_format_fabric_metrics(link_status))
        if query.ports:
            parts.append(_format_port_metrics(api_context, link_status))
    return StreamedBody(MEDIA_TYPE, map(str.encode, chain(*parts)))


@dataclass
class _FamilyCollector(Collector):
    family: Metric

    def collect(self) -> list[Metric]:
        return [self.family]


def _format_family(family: Metric) -> str:
    return generate_latest(_FamilyCollector(family)).decode()


def _format_samples(
    name: str, help_text: str, label_names: Sequence[str], samples: Mapping[tuple[str, ...], float]
) -> str:
    """`samples` is keyed by the values of `label_names`. A `name` that ends in `_total` is a counter."""
    family_type = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    family = family_type(f"ibweave_{name}", help_text, labels=label_names)
    for label_values, value in samples.items():
        family.add_metric(label_values, value)
    return _format_family(family)


def _format_value(name: str, help_text: str, value: float) -> str:
    return _format_samples(name, help_text, (), {(): value})


def _format_sm_metrics(api_context: ApiContext, sm_status: SmStatus) -> Iterator[str]:
    mad_counters = api_context.sm.smp_counters
    states: dict[tuple[str, ...], bool] = {(name,): state == sm_status.state for state, name in STATE_NAMES.items()}
    alarm_counts: Counter[tuple[str, ...]] = Counter(
        (str(alarm.code), str(alarm.code.severity), alarm.code.title) for alarm in sm_status.alarms
    )
    yield _format_samples("build_info", "The version.", ["version"], {(get_version(),): 1})
    yield _format_samples("state", "1 for the current SMState of this SM.", ["state"], states)
    yield _format_value(
        "subnet_up", "1 if this SM is master and every port is managed.", sm_status.unresolved_faults == ()
    )
    yield _format_samples("findings", "Active alarms.", ["code", "level", "title"], alarm_counts)
    yield _format_value("drains", "Drained links and switches.", len(api_context.runtime_config.drains))
    yield _format_value("repairs_total", "Reroutes since bring-up.", sm_status.repair_count)
    yield _format_value(
        "last_repair_seconds", "From detection of a change to the last LFT Set.", sm_status.last_repair_s
    )
    if quality := sm_status.route_quality:
        ratios = {"max_link_load": quality.max_link_load_ratio, "bisection": quality.bisection_ratio}
        yield _format_samples(
            "route_quality_ratio",
            "The value of the routes divided by that of fresh routes on the same fabric.",
            ["measure"],
            {(measure,): ratio for measure, ratio in ratios.items() if ratio is not None},
        )
    yield _format_value("smps_total", "SMPs sent.", mad_counters.requests)
    yield _format_value("smp_losses_total", "SMPs whose first attempt timed out.", mad_counters.losses)
    yield _format_value("smp_timeouts_total", "SMPs that timed out after all retries.", mad_counters.timeouts)


def _format_sa_metrics(statistics: SaStatistics) -> Iterator[str]:
    requests: Counter[tuple[str, ...]] = Counter()
    for record, count in statistics.requests.items():
        requests[(_RECORD_NAMES.get(record, "other"),)] += count
    errors: dict[tuple[str, ...], int] = {
        (f"{status:#06x}",): count for status, count in statistics.error_statuses.items()
    }
    buckets = list(zip([*map(str, LATENCY_BOUNDS_S), "+Inf"], accumulate(statistics.latencies), strict=True))
    yield _format_samples("sa_requests_total", "SA requests served.", ["record"], requests)
    yield _format_samples("sa_refusals_total", "SA requests that got an error status.", ["status"], errors)
    yield _format_value(
        "sa_dropped_total", "SA requests dropped: queue full, or invalid key or source.", statistics.dropped
    )
    yield _format_value(
        "sa_undelivered_total", "SA responses and Reports that were not delivered.", statistics.undelivered
    )
    yield _format_family(
        HistogramMetricFamily(
            "ibweave_sa_latency_seconds",
            "From receipt of an SA request to its response.",
            buckets,
            statistics.latency_sum_s,
        )
    )


def _format_fabric_metrics(link_status: LinkStatus) -> Iterator[str]:
    fabric = link_status.topology_view.fabric
    counts = np.bincount(link_status.state, minlength=len(LINK_STATES)).tolist()
    yield _format_value("hosts", "HCA ports that are up.", len(fabric.get_ca_ports()))
    yield _format_value("switches", "Switches that are up.", len(fabric.get_present_switches()))
    yield _format_samples(
        "cables",
        "Links, by state.",
        ["state"],
        {(state,): count for state, count in zip(LINK_STATES, counts, strict=True)},
    )


def _format_port_metrics(api_context: ApiContext, link_status: LinkStatus) -> Iterator[str]:
    topology_view = link_status.topology_view
    counter_table = api_context.service.perfmgr.counter_table
    fabric = topology_view.fabric
    layout = topology_view.layout
    names = [_escape_label(name) for name in layout.names]
    guids = layout.guids
    ports = np.append(layout.local_ports, layout.remote_ports)
    peers = np.append(layout.remote_ports, layout.local_ports)
    labels: list[str] = []  # parallel to `ports`
    for batch_start in range(0, len(ports), BATCH_SIZE):
        local_ports = ports[batch_start : batch_start + BATCH_SIZE]
        remote_ports = peers[batch_start : batch_start + BATCH_SIZE]
        columns = (
            fabric.port_node[local_ports],
            fabric.port_number[local_ports],
            fabric.port_node[remote_ports],
            fabric.port_number[remote_ports],
        )
        labels += [
            f'{{node="{names[node]}",guid="{guids[node]}",port="{number}",'
            f'peer="{names[peer]}",peer_guid="{guids[peer]}",peer_port="{peer_number}"'
            for node, number, peer, peer_number in zip(*(column.tolist() for column in columns), strict=True)
        ]
        yield ""  # lets the throttle pause between batches

    def format_port_family(
        name: str, help_text: str, values: NDArray[Any], indexes: Ints, extra_labels: str = ""
    ) -> Iterator[str]:
        yield _format_samples(name, help_text, (), {}) if help_text else ""
        for batch_start in range(0, len(indexes), BATCH_SIZE):
            batch = indexes[batch_start : batch_start + BATCH_SIZE]
            pairs = zip(batch.tolist(), values[batch].tolist(), strict=True)
            yield "".join([f"ibweave_{name}{labels[index]}{extra_labels}}} {value}\n" for index, value in pairs])

    for state, name in list(enumerate(LINK_STATES))[1:]:
        help_text = "1 for each link whose state is not up." if state == 1 else ""  # one header per family
        indexes = np.flatnonzero(link_status.state == state)
        yield from format_port_family(
            "cable_state", help_text, np.ones_like(link_status.state), indexes, f',state="{name}"'
        )
    speeds = (link_status.gbps * 1e9 / 8).astype(np.int64)
    yield from format_port_family(
        "cable_speed_bytes", "Nominal link rate, in bytes per second.", speeds, np.flatnonzero(topology_view.connected)
    )

    totals = pad_to_length(counter_table.totals, fabric.port_count)[ports]
    is_read = ~np.isnan(pad_to_length(counter_table.read_times, fabric.port_count, np.nan)[ports])
    errors = totals[:, ERROR_COLUMNS].sum(axis=1)
    yield from format_port_family(
        "port_link_errors_total", "The sum of the link's error counters.", errors, np.flatnonzero(is_read)
    )
    for counter, column in COLUMN_BY_COUNTER.items():
        is_data = counter.endswith("_words")
        name = counter.replace("_words", "_bytes")
        values = totals[:, column] * np.uint64(BYTES_PER_WORD if is_data else 1)
        indexes = np.flatnonzero(is_read & (is_data | (values > 0)))
        yield from format_port_family(f"port_{name}_total", f"The port's {name.replace('_', ' ')}.", values, indexes)
    saturated_counts = pad_to_length(counter_table.saturated, fabric.port_count)[ports].sum(axis=1)
    yield from format_port_family(
        "port_saturated_counters",
        "Counters at their maximum value.",
        saturated_counts,
        np.flatnonzero(saturated_counts),
    )


def _escape_label(text: str) -> str:
    return text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")
