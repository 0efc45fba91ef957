"""The lab's SMs, which can be started and stopped while programs run."""

import asyncio
from collections.abc import Callable
from logging import Logger

from ibweave.config.configuration import Configuration
from ibweave.daemon.service import Service
from ibweave.events import EventLog, LogEntry
from ibweave.sim.simulator import Simulator
from ibweave.storage.state_files import StateFileStore
from ibweave.transport.packet_capture import wrap_with_capture
from ibweave.util.errors import OperatorError
from ibweave.wire.smp import SMState

EVENT_POLL_INTERVAL_S = 0.1


class LabSubnetManagers:
    def __init__(
        self, sim: Simulator, config: Configuration, logger: Logger, show_event: Callable[[str, LogEntry], None]
    ) -> None:
        """`show_event` is called with the SM's node name and each entry of its event log."""
        self._sim = sim
        self._config = config
        self._logger = logger
        self._show_event = show_event
        self._running: dict[Service, asyncio.Task[None]] = {}
        self._pcap_file = config.options.pcap_file  # only the first SM captures

    async def start_on_host(self, host: str) -> None:
        """Start another SM."""
        await self.start_on_port(self._sim.resolve_port(host))

    async def stop_master(self) -> None:
        """Stop the master SM, with a handover to a standby."""
        master = self._get_master()
        await master.sm.step_down()
        await self._terminate_service(master)

    async def kill_master(self) -> None:
        """Kill the master SM, without a handover."""
        await self._terminate_service(self._get_master())

    async def start_on_port(self, port_index: int) -> None:
        """Start an SM, and return when it has brought up the subnet or is in STANDBY."""
        port = self._sim.attach(port_index)
        event_log = EventLog(self._logger)
        try:
            pcap_file = self._pcap_file
            self._pcap_file = None
            service = Service(
                wrap_with_capture(port, self._logger, pcap_file),
                self._config,
                event_log,
                StateFileStore(None, event_log),
            )
        except OperatorError:
            port.close()
            raise
        name = self._sim.fabric.format_node(self._sim.fabric.port_node[port_index])
        task = asyncio.create_task(self._run_service(service, name, lambda: bool(port.channels)))
        self._running[service] = task
        first_report = asyncio.create_task(service.wait_for_first_report())
        await asyncio.wait([task, first_report], return_when=asyncio.FIRST_COMPLETED)

    async def wait_until_idle(self) -> None:
        """Wait until the master SM has written all pending changes to the switches."""
        await asyncio.sleep(0.01)  # lets the SA pass recent joins to the SM
        for service in self._get_masters():
            await service.sm.wait_until_idle()

    async def _run_service(self, service: Service, name: str, has_power: Callable[[], bool]) -> None:
        last_serial = 0

        def show_new_events() -> None:
            nonlocal last_serial
            for entry in service.event_log.get_history(last_serial):
                last_serial = entry.serial
                self._show_event(name, entry)

        service.status_publisher.listeners.append(show_new_events)
        try:
            async with asyncio.TaskGroup() as group:
                service_task = group.create_task(service.run())
                while has_power():
                    await asyncio.sleep(EVENT_POLL_INTERVAL_S)
                    show_new_events()
                service_task.cancel()
        finally:
            del self._running[service]

    def _get_masters(self) -> list[Service]:
        return [service for service in self._running if service.status_publisher.current.state == SMState.MASTER]

    def _get_master(self) -> Service:
        if not (masters := self._get_masters()):
            raise OperatorError("No SM in the lab is in state MASTER", "Start one with `fabric start HOST`")
        return masters[0]

    async def _terminate_service(self, service: Service) -> None:
        if task := self._running.get(service):
            service.port.close()
            task.cancel()
            await asyncio.wait([task])
