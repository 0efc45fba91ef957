"""The interface of a local InfiniBand port, limited to what the kernel's umad interface provides."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from ibweave.wire.mad import Method


class Registration(NamedTuple):
    """A MAD agent for one management class. It receives requests with `methods`, and all responses to its requests."""

    mad_class: int
    version: int
    methods: tuple[Method, ...] = ()
    rmpp: bool = False


class Channel(Protocol):
    """One umad descriptor. It carries whole packets, as `wire.umad` describes them."""

    def get_agent_id(self, mad_class: int) -> int:
        """Return the agent ID for the umad header of a packet of `mad_class`."""

    def send(self, packet: bytes) -> None:
        """Send `packet`. Thread-safe. The packet may have been transmitted even if this raises OSError."""

    def receive(self) -> bytes | None:
        """Return the next queued packet, or None, without blocking. Call only from the `watch` callback."""

    def watch(self, on_readable: Callable[[], None]) -> None:
        """Call `on_readable` repeatedly while packets are queued.

        A real channel calls it from the channel's thread, a simulated channel from the event loop.
        """


class Port(Protocol):
    @property
    def guid(self) -> int: ...

    @property
    def name(self) -> str:
        """The device name and port number, such as `mlx5_0 port 1`."""

    def open(self, *registrations: Registration) -> Channel: ...

    def advertise_sm(self) -> None:
        """Set IsSM until `close`. Raises OperatorError if another SM is running on this port."""

    def close(self) -> None:
        """Clear IsSM and close every channel."""
