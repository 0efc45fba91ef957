"""Fair scheduling of SA requests among clients.

The kernel has one receive queue for all hosts, so one host's flood would delay every other. The SA therefore drains
it as fast as possible into bounded per-port queues, and serves those round-robin.
"""

from collections import deque
from collections.abc import Iterator

MAX_QUEUED_PER_PORT = 4096
MAX_QUEUED = 1 << 16  # in total; above it, MAX_QUEUED_PER_PORT_OVERLOADED applies
MAX_QUEUED_PER_PORT_OVERLOADED = 4
MAX_JOBS = 8  # concurrent multi-chunk responses; bounds their memory

ResponseJob = Iterator[bytes | None]  # yields None after each chunk, and finally the response


class ClientQueue:
    __slots__ = ("job", "port", "requests")

    def __init__(self, port: int) -> None:
        self.port = port
        self.requests: deque[tuple[float, bytes]] = deque()  # (receive time, packet)
        self.job: ResponseJob | None = None  # for the request at the head of the queue

    def finish_request(self) -> None:
        """Dequeue the first request, and the retransmissions of it that follow."""
        self.job = None
        _, packet = self.requests[0]
        while self.requests and self.requests[0][1] == packet:
            self.requests.popleft()


class RoundRobinScheduler:
    def __init__(self) -> None:
        self._clients: dict[int, ClientQueue] = {}
        self._run_queue: deque[ClientQueue] = deque()
        self._with_jobs: set[ClientQueue] = set()
        self._blocked: deque[ClientQueue] = deque()  # removed from the run queue until a job ends
        self._queued_count = 0

    def __bool__(self) -> bool:
        return bool(self._run_queue)

    def enqueue_packet(self, port: int, now: float, packet: bytes) -> bool:
        """Return False if the port's queue is full and `packet` is dropped."""
        client = self._clients.get(port)
        if client is None:
            client = self._clients[port] = ClientQueue(port)
            self._run_queue.append(client)
        elif len(client.requests) >= (
            MAX_QUEUED_PER_PORT if self._queued_count < MAX_QUEUED else MAX_QUEUED_PER_PORT_OVERLOADED
        ):
            return False
        client.requests.append((now, packet))
        self._queued_count += 1
        return True

    def iterate_round(self, max_clients: int) -> Iterator[ClientQueue]:
        """Yield up to `max_clients` clients in round-robin order, requeueing each one that still has requests."""
        for _ in range(min(max_clients, len(self._run_queue))):
            client = self._run_queue.popleft()
            self._queued_count -= len(client.requests)
            try:
                yield client
            finally:
                self._queued_count += len(client.requests)
                self._requeue_client(client)

    def _requeue_client(self, client: ClientQueue) -> None:
        if client.job is None and client in self._with_jobs:
            self._with_jobs.remove(client)
            if self._blocked:
                self._with_jobs.add(self._blocked[0])
                self._run_queue.append(self._blocked.popleft())
        if client.job is not None and client not in self._with_jobs:
            if len(self._with_jobs) >= MAX_JOBS:
                client.job = None  # a job has no side effects, so it can be restarted
                self._blocked.append(client)
                return
            self._with_jobs.add(client)
        if client.requests:
            self._run_queue.append(client)
        else:
            del self._clients[client.port]
