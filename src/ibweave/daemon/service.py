"""The SM, the SA and the PerfMgr, together on one port."""

import asyncio

import numpy as np

from ibweave.config.configuration import Configuration
from ibweave.congestion.cc_manager import CongestionControlManager
from ibweave.daemon.cabling_monitor import CablingMonitor
from ibweave.daemon.jit_preload import preload_kernels
from ibweave.events import EventLog
from ibweave.perfmgr.poller import PerfManager
from ibweave.runtime_config.config import RuntimeConfig
from ibweave.runtime_config.factory import open_config_store
from ibweave.sa.server import SaServer
from ibweave.sm.subnet_manager import SubnetManager
from ibweave.storage.state_files import StateFileStore
from ibweave.transport.port import Port
lazy from ibweave.sim.simulator import Simulator


class Service:
    """Must be constructed inside the event loop. It accesses files only through `store`, and handles no signal."""

    def __init__(self, port: Port, config: Configuration, event_log: EventLog, store: StateFileStore) -> None:
        self.port, self.event_log, self.store = port, event_log, store
        self.sa = SaServer(port, event_log, lambda: self.sm.notify_sa_changes(), asyncio.get_running_loop().time)
        self.sm: SubnetManager = SubnetManager(port, config, event_log, store, self.sa)
        self.status_publisher = self.sm.status_publisher
        config_store = open_config_store(store, port.guid, self.sm, event_log)
        self.runtime_config = RuntimeConfig(config_store, store, self.sm, event_log)
        self.simulator: Simulator | None = None  # under `run --sim`, for fault injection through the API
        self.perfmgr = PerfManager(
            port,
            event_log,
            lambda: self.status_publisher.current.snapshot,
            lambda: self.status_publisher.is_busy,
            self.sa.get_request_count,
        )
        self.status_publisher.listeners.append(self.perfmgr.wake)
        self.sm.trap_handler.on_link_errors = lambda port: self.perfmgr.poll_now(np.array([port]))
        self._cc_manager = CongestionControlManager(port, config.options, event_log, self.status_publisher)
        self.sm.on_ports_reinitialized = self._cc_manager.add_reinitialized_ports
        self._cabling_monitor = CablingMonitor(config.options.cabling_plan_file, event_log, self.status_publisher)
        self._is_advertised = False

    async def advertise_unless_managed(self) -> None:
        """Set IsSM, unless another SM manages the port: `run` then does. Raises OperatorError."""
        if not self._is_advertised and not await self.sm.is_managed_by_remote_sm():
            self.port.advertise_sm()
            self._is_advertised = True

    async def run(self) -> None:
        """Run until cancelled. For a clean stop, await `sm.step_down` first."""
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self.perfmgr.run())
            tasks.create_task(self._cc_manager.run())
            tasks.create_task(self.runtime_config.run())
            tasks.create_task(self._cabling_monitor.run())
            await self.advertise_unless_managed()
            if not self._is_advertised:
                # OpenSM hands over as soon as it sees IsSM, so a takeover must not have to compile anything.
                await preload_kernels(self.sm.config, self.event_log)
                self.port.advertise_sm()
            await self.sm.run()

    def set_config(self, config: Configuration) -> None:
        self.runtime_config.set_configuration(config)
        self._cabling_monitor.reload_plan(config.options.cabling_plan_file)

    async def wait_for_first_report(self) -> None:
        """Wait until the first bring-up attempt has finished, or this SM is not the master."""
        await self.status_publisher.wait_until(
            lambda: (
                self.status_publisher.current.unresolved_faults is not None or self.status_publisher.current.is_passive
            )
        )
