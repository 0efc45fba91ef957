"""A UD queue pair on a simulated port, for IPoIB and for clients that receive SA Reports."""

from collections.abc import Callable
from typing import NamedTuple

from ibweave.sim.host.mad_dispatcher import MadDispatcher
from ibweave.sim.network.forwarding import Drop
from ibweave.sim.network.link_model import Datagram


class SendRequest(NamedTuple):
    dlid: int
    qpn: int
    payload: bytes
    sl: int = 0
    dgid: int = 0


class WorkCompletion(NamedTuple):
    work_id: int
    ok: bool


class QueuePair:
    def __init__(
        self, dispatcher: MadDispatcher, on_receive: Callable[[Datagram], None], q_key: int, pkey_index: int
    ) -> None:
        self._dispatcher = dispatcher
        self._on_receive = on_receive
        self.q_key = q_key
        self.pkey_index = pkey_index
        self.groups: set[tuple[int, int]] = set()
        self.on_completion: Callable[[WorkCompletion], None] = lambda completion: None
        self.qpn = dispatcher.allocate_qpn()
        self.open()

    def open(self) -> None:
        """Register the queue pair with its port. After a reboot, this restores it with the same QPN."""
        self._dispatcher.queue_pairs[self.qpn] = self

    @property
    def pkey(self) -> int:
        """The current entry at `pkey_index` in the port's PKey table, as on hardware."""
        return self._dispatcher.get_pkey(self.pkey_index)

    @property
    def gid(self) -> int:
        return self._dispatcher.get_gid()

    def attach_multicast(self, mgid: int, mlid: int) -> None:
        """Receive this group's packets that reach the port. The caller must also join the group at the SA."""
        self.groups.add((mgid, mlid))

    def detach_multicast(self, mgid: int, mlid: int) -> None:
        self.groups.discard((mgid, mlid))

    def send(
        self, dlid: int, qpn: int, payload: bytes, *, sl: int = 0, q_key: int | None = None, dgid: int = 0
    ) -> list[Drop]:
        """Send `payload`, and return the port and reason of each drop. For multicast, `dgid` must be the MGID."""
        dispatcher = self._dispatcher
        q_key = self.q_key if q_key is None else q_key
        sgid = self.gid if dgid else 0
        datagram = Datagram(
            dispatcher.hardware.lid[dispatcher.port], dlid, self.qpn, qpn, payload, sl, self.pkey, q_key, sgid, dgid
        )
        return dispatcher.data_plane.send(dispatcher.port, datagram)

    def post_send(self, request: SendRequest, work_id: int, signalled: bool) -> None:
        """Post a send. Completions are in order, for signalled or failed sends only; a fabric drop is no failure."""
        dlid, qpn, payload, sl, dgid = request
        if ok := self.qpn in self._dispatcher.queue_pairs:
            self.send(dlid, qpn, payload, sl=sl, dgid=dgid)
        if signalled or not ok:
            hardware = self._dispatcher.hardware
            hardware.loop.schedule_event(hardware.timing.hop_s, self.on_completion, WorkCompletion(work_id, ok))

    def deliver(self, datagram: Datagram) -> None:
        if self.qpn in self._dispatcher.queue_pairs:
            self._on_receive(datagram)

    def close(self) -> None:
        self._dispatcher.queue_pairs.pop(self.qpn, None)
