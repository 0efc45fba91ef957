"""Discovers a live fabric and computes what a master's first pass would write, without sending any Set.

No programmer's `apply_changes` is called. As a second safeguard, the channel rejects every method but Get.
"""

from collections.abc import Callable
from dataclasses import dataclass

from ibweave.config.configuration import Configuration
from ibweave.events import EventLog
from ibweave.fabric.model import Fabric
from ibweave.sm.attributes.port_info import is_local_link_down
from ibweave.sm.context import SmContext
from ibweave.sm.discovery.discovery import LocalPortTimeoutError, discover_fabric
from ibweave.sm.discovery.remote_sms import RemoteSmTable
from ibweave.sm.master_loop import PassPlan
from ibweave.sm.subnet_manager import SubnetManager
from ibweave.storage.state_files import StateFileStore
from ibweave.subnet.sa_interface import SaPendingChanges
from ibweave.subnet.snapshot import Snapshot
from ibweave.transport.port import Channel, Port, Registration
from ibweave.util.arrays import Ints
from ibweave.util.errors import OperatorError
from ibweave.wire.mad import Mad, MadClass, Method
from ibweave.wire.umad import HEADER_SIZE

_METHOD = Mad.method.add_byte_offset(HEADER_SIZE)


class ReadOnlyChannel:
    """A channel that sends only Gets."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel

    def get_agent_id(self, mad_class: int) -> int:
        return self._channel.get_agent_id(mad_class)

    def send(self, packet: bytes) -> None:
        if _METHOD.get(packet) != Method.GET:
            raise AssertionError(f"a dry run sends only Gets, not method {_METHOD.get(packet):#04x}")
        self._channel.send(packet)

    def receive(self) -> bytes | None:
        return self._channel.receive()

    def watch(self, on_readable: Callable[[], None]) -> None:
        self._channel.watch(on_readable)


class ReadOnlyPort:
    """A port whose channels send only Gets, and receive no requests: those belong to any SM that runs on it."""

    def __init__(self, port: Port) -> None:
        self._port = port
        self.guid = port.guid
        self.name = port.name

    def open(self, *registrations: Registration) -> Channel:
        return ReadOnlyChannel(self._port.open(Registration(MadClass.DIRECTED, 1)))

    def advertise_sm(self) -> None:
        raise AssertionError("a dry run must not set IsSM")

    def close(self) -> None:
        self._port.close()


class _NullSa:
    """An SA without clients."""

    def publish_snapshot(self, snapshot: Snapshot | None) -> None: ...
    def reserve_mlids(self, mlids: frozenset[int]) -> None: ...
    def handle_port_reset(self, ports: Ints) -> None: ...
    def report_trap(self, notice: bytes, sender: int | None) -> None: ...
    def take_pending_changes(self) -> SaPendingChanges:
        return SaPendingChanges({}, {})


@dataclass(frozen=True)
class DryRunResult:
    context: SmContext  # its fabric has the devices' current attributes, and the LIDs that would be assigned
    discovered_fabric: Fabric  # before LID assignment, which may quarantine devices
    remote_sms: RemoteSmTable
    plan: PassPlan


async def run_dry_run(port: Port, config: Configuration, event_log: EventLog, store: StateFileStore) -> DryRunResult:
    """Compute what becoming master on `port` now would change. `store` must be read-only."""
    sm = SubnetManager(ReadOnlyPort(port), config, event_log, store, _NullSa())
    context = sm.context
    try:
        await discover_fabric(context)
    except LocalPortTimeoutError:
        remedy = "If it is locked by an M_Key, give that key as m_key"
        raise OperatorError(f"The local port, {port.name}, does not answer", remedy) from None
    if is_local_link_down(context.fabric_state):
        raise OperatorError(f"The local port, {port.name}, has no link", "Check its cable, or choose another with -g")

    await sm.remote_sms.refresh_sm_info()
    master_loop = sm.create_master_loop()
    discovered_fabric = context.fabric.copy()
    return DryRunResult(context, discovered_fabric, sm.remote_sms, await master_loop.plan_pass())
