"""SA request statistics, for the API and the metrics."""

from bisect import bisect_left
from collections import Counter
from dataclasses import dataclass, field, replace

LATENCY_BOUNDS_S = (0.0001, 0.0003, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0)
OTHER_ATTRIBUTE = 0  # the key for all unsupported attributes


@dataclass
class SaStatistics:
    requests: Counter[int] = field(default_factory=Counter)  # by `wire.sa.SaAttribute`, or OTHER_ATTRIBUTE
    error_statuses: Counter[int] = field(default_factory=Counter)  # response count by MAD status
    requests_by_port: Counter[int] = field(default_factory=Counter)  # by end port
    # Histogram of the time from receiving a request to responding: one bucket per bound, plus an overflow bucket.
    latencies: list[int] = field(default_factory=lambda: [0] * (len(LATENCY_BOUNDS_S) + 1))
    latency_sum_s: float = 0.0
    dropped: int = 0  # full queue, invalid SA_Key or unknown source LID
    undelivered: int = 0  # responses and Reports

    def record_requests(self, attribute: int, ports: list[int], latency_s: float) -> None:
        """Record one request from each entry of `ports`."""
        request_count = len(ports)
        self.requests[attribute] += request_count
        for port in ports:
            self.requests_by_port[port] += 1
        self.latencies[bisect_left(LATENCY_BOUNDS_S, latency_s)] += request_count
        self.latency_sum_s += latency_s * request_count

    def copy(self) -> SaStatistics:
        """Return a copy. Thread-safe, because `dict.copy` is atomic."""
        requests, error_statuses, by_port = (
            Counter(dict.copy(counter)) for counter in (self.requests, self.error_statuses, self.requests_by_port)
        )
        return replace(
            self,
            requests=requests,
            error_statuses=error_statuses,
            requests_by_port=by_port,
            latencies=self.latencies.copy(),
        )
