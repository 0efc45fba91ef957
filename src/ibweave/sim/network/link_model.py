"""Shared by the management and data planes: the datagram, the receiver interfaces, and packet loss and jitter."""

from collections.abc import Callable
from random import Random
from typing import Any, NamedTuple, Protocol

from ibweave.sim.clock import VirtualLoop

SMI_QP, GSI_QP, MULTICAST_QP = 0, 1, 0xFFFFFF


class Datagram(NamedTuple):
    """An unreliable datagram. It has a GRH if `dgid` is set."""

    slid: int
    dlid: int
    source_qp: int
    dest_qp: int
    payload: bytes
    sl: int = 0
    pkey: int = 0xFFFF
    q_key: int = 0
    sgid: int = 0
    dgid: int = 0

    def build_reply(self, payload: bytes) -> Datagram:
        slid, dlid, source_qp, dest_qp, _, sl, pkey, q_key, sgid, dgid = self
        return Datagram(dlid, slid, dest_qp, source_qp, payload, sl, pkey, q_key, dgid, sgid)


class UdReceiver(Protocol):
    """A UD queue pair other than QP0 and QP1."""

    q_key: int
    groups: set[tuple[int, int]]  # MGID and MLID

    @property
    def pkey(self) -> int: ...

    def deliver(self, datagram: Datagram) -> None: ...


class HostEndpoint(Protocol):
    """The kernel MAD layer and queue pairs of an end port."""

    queue_pairs: dict[int, UdReceiver]

    def receive_directed(self, mad: bytearray) -> None: ...

    def receive(self, datagram: Datagram) -> None: ...


class LinkModel:
    def __init__(self, loop: VirtualLoop, rng: Random) -> None:
        self._schedule_event = loop.schedule_event
        self._random = rng.random
        self.loss_probability = 0.0  # per packet
        self.jitter_s = 0.0  # the maximum random delay per packet, which can reorder packets

    def transmit(self, latency_s: float, receive: Callable[[Any], None], packet: object) -> bool:
        """Schedule `receive(packet)` after `latency_s` plus jitter. Return False if the packet is lost."""
        if self.loss_probability and self._random() < self.loss_probability:
            return False
        self._schedule_event(
            latency_s + self._random() * self.jitter_s if self.jitter_s else latency_s, receive, packet
        )
        return True
