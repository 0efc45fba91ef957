"""sa_latency_client.py: query a PathRecord every 2 ms until SIGTERM, then print each send time and latency.

The load is open-loop, like that of many independent hosts, so a stall is weighted by its duration.
"""

import json
import math
import signal
import threading
import time

from lab.readback import Port
from lab.sa_throughput_client import SA_CLASS, build_queries, is_expected_reply

QUERY_INTERVAL_S = 0.002
PAIR_COUNT = 1000


def measure_latencies(stop: threading.Event) -> list[tuple[float, float]]:
    sm_lid, mads, expected = build_queries(PAIR_COUNT, by_lid=False)
    sa_port = Port(SA_CLASS, 2)
    send_times = []
    latencies_s = {}
    print("querying", flush=True)
    while not stop.is_set():
        send_times.append(time.monotonic())
        sa_port.send(
            sa_port.build_umad_header(sm_lid, 1), mads[(len(send_times) - 1) % PAIR_COUNT], len(send_times) - 1
        )
        while (remaining_s := send_times[-1] + QUERY_INTERVAL_S - time.monotonic()) > 0 and sa_port.wait_readable(
            math.ceil(remaining_s * 1000)
        ):
            tid, reply = sa_port.receive()
            if is_expected_reply(reply, expected[tid % PAIR_COUNT]):
                latencies_s[tid] = time.monotonic() - send_times[tid]
    return [(send_time, latencies_s.get(tid, math.inf)) for tid, send_time in enumerate(send_times)]


if __name__ == "__main__":
    stop = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stop.set())
    print(json.dumps(measure_latencies(stop)), flush=True)
