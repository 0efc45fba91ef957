"""A simulated CA port as the kernel exposes it to IPoIB: PortInfo, PKeys, port events and SA queries."""

from collections.abc import Callable

from ibweave.ipoib.resolver import UnresolvedError
from ibweave.ipoib.sa_client import SaClient, SaQuery
from ibweave.sim.devices.hardware import PortEvent
from ibweave.sim.simulator import Simulator
from ibweave.wire.sa import SaStatus
from ibweave.wire.smp import DEFAULT_PKEY, FULL_MEMBER, PortInfo, PortState

_STATUS_NAMES = {int(status): status.name.lower().replace("_", " ") for status in SaStatus}


class CaPort:
    def __init__(self, sim: Simulator, port: int) -> None:
        self.sim = sim
        self.port = port
        self.listeners: list[Callable[[PortEvent], None]] = []
        self._open_umad()
        sim.add_event_listener(port, self._on_event)

    @property
    def port_info(self) -> PortInfo:
        return PortInfo(self.sim.hardware.get_port_info(self.port))

    @property
    def is_active(self) -> bool:
        return self.sim.hardware.get_port_state(self.port) == PortState.ACTIVE

    @property
    def partitions(self) -> list[int]:
        """The port's PKeys without the membership bit, in table order."""
        return list(dict.fromkeys(pkey & DEFAULT_PKEY for pkey in self.sim.get_pkeys(self.port) if pkey & DEFAULT_PKEY))

    def get_pkey_index(self, partition: int) -> int | None:
        """Return the table index of `partition`, or None. A full-member entry takes precedence over a limited one."""
        table = self.sim.get_pkeys(self.port)
        return next((table.index(pkey) for pkey in (partition | FULL_MEMBER, partition) if pkey in table), None)

    async def query_sa(self, query: SaQuery) -> bytes:
        """Return the record in the SA's response. Raise UnresolvedError on an error status, or TimeoutError."""
        if not self.is_active:
            raise UnresolvedError("the port is not Active")
        client = self._client
        info = self.port_info
        client.sm_lid = info.sm_lid
        client.sm_sl = info.sm_sl
        client.pkey_index = self.get_pkey_index(DEFAULT_PKEY) or 0
        try:
            status, records = await client.send_query(query)
        except TimeoutError:
            raise TimeoutError(f"query to the SA at LID {info.sm_lid} timed out") from None
        if not records:
            raise UnresolvedError(f"the SA returned {_STATUS_NAMES.get(status, f'status {status:#06x}')!r}")
        return records[0]

    def _open_umad(self) -> None:
        self._umad = self.sim.attach(self.port)
        self._client = SaClient(self._umad, self.port_info.sm_lid)

    def _on_event(self, event: PortEvent) -> None:
        if not self._umad.channels:  # the host has been rebooted
            self._open_umad()
        for listener in self.listeners:
            listener(event)
