"""One `ibweave run`, from opening the log to the exit status: files, signals and threads."""

import asyncio
import signal
import sys
from collections.abc import Callable, Coroutine, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from ibweave.config.configuration import LoadResult
from ibweave.config.loader import load_configuration
from ibweave.config.options import find_changed_keys
from ibweave.daemon import error_codes, systemd
from ibweave.daemon.allocator import tune_allocator
from ibweave.daemon.daemonize import daemonize_process, write_pidfile
from ibweave.daemon.dump_scheduler import DumpScheduler
from ibweave.daemon.jit_preload import log_jit_compilation, preload_kernels, tune_garbage_collector
from ibweave.daemon.service import Service
from ibweave.daemon.signals import handle_signals
from ibweave.daemon.state_directory import claim_state_directory
from ibweave.daemon.threads import run_in_daemon_thread
from ibweave.events import Alarm, EventLog
from ibweave.events.sinks import SYSLOG_SOCKET, LogSinks
from ibweave.events.types import ConfigReloaded, SmExiting
from ibweave.fabric.model import Fabric
from ibweave.storage.state_files import StateFileStore
from ibweave.transport.packet_capture import wrap_with_capture
from ibweave.transport.port import Port
from ibweave.util.errors import OperatorError
lazy from ibweave.daemon.simulated_port import open_simulated_port
lazy from ibweave.sim.clock import run_virtual
lazy from ibweave.sim.simulator import Simulator
lazy from ibweave.transport.devices import list_unmanaged_ports
lazy from ibweave.transport.umad import open_local_port

SWITCH_INTERVAL_S = 0.001  # the longest that a busy thread can delay the SA and the request window
STEP_DOWN_TIMEOUT_S = 5.0
MIN_RELOAD_INTERVAL_S = 0.25
LOCAL_PORT_CHECK_INTERVAL_S = 60.0
LOG_CHECK_INTERVAL_S = 1.0

# Each task runs concurrently with the service, and is cancelled with it.
BackgroundTaskFactory = Callable[[Service], Coroutine[Any, Any, None]]


@dataclass(frozen=True)
class DaemonOptions:
    config_path: Path | None
    flags: Mapping[str, object]
    simulated_fabric: Fabric | None = None
    background_tasks: tuple[BackgroundTaskFactory, ...] = ()


def run_process(daemon_options: DaemonOptions) -> int:
    """Run the daemon, and return its exit status."""
    loaded = load_configuration(daemon_options.config_path, daemon_options.flags)
    options = loaded.config.options
    on_started = daemonize_process() if options.daemon else lambda: None
    sys.setswitchinterval(SWITCH_INTERVAL_S)
    tune_allocator()
    with ExitStack() as cleanup:
        log = LogSinks(
            options.log_file,
            flags=options.log_flags,
            max_mb=options.log_max_size,
            append=options.accum_log_file,
            prefix=options.log_prefix,
            json_file=options.log_json_file,
            syslog=None if daemon_options.simulated_fabric else SYSLOG_SOCKET,
        )
        cleanup.callback(log.close)
        process = _Process(daemon_options, loaded, log, cleanup)
        if daemon_options.simulated_fabric:
            return run_virtual(process.run(on_started), paced=True)
        return asyncio.run(process.run(on_started))


class _Process:
    def __init__(self, daemon_options: DaemonOptions, loaded: LoadResult, log: LogSinks, cleanup: ExitStack) -> None:
        self._daemon_options = daemon_options
        self._loaded = loaded
        self._log = log
        self._cleanup = cleanup
        self._event_log = EventLog(log.logger)
        self._stop_requested = asyncio.Event()
        self._reload_requested = asyncio.Event()
        self._reload_lock = asyncio.Lock()
        self._failure: OperatorError | None = None
        self._simulator: Simulator | None = None

    async def run(self, on_started: Callable[[], None]) -> int:
        options = self._loaded.config.options
        self._log_config_warnings()
        log_jit_compilation(self._event_log)
        port, store = self._open_port()
        signal_handlers = ExitStack()
        try:
            port = wrap_with_capture(port, self._log.logger, options.pcap_file)
            service = Service(port, self._loaded.config, self._event_log, store)
            service.simulator = self._simulator
            callbacks: dict[int, Callable[[], None]] = {
                signal.SIGTERM: self._stop_requested.set,
                signal.SIGINT: self._stop_requested.set,
                signal.SIGHUP: self._reload_requested.set,
                signal.SIGUSR1: self._log.reopen,
            }
            signal_handlers.enter_context(handle_signals(callbacks))
            await service.advertise_unless_managed()
            if options.pidfile:  # only now, because whoever reads it may signal at once
                write_pidfile(options.pidfile, self._cleanup)
            on_started()
            systemd.notify_ready()
            await self._run_service(service)
        finally:
            port.close()
            self._event_log.publish(SmExiting())
            signal_handlers.close()  # a further Ctrl-C need not wait for a thread that compiles
        if self._failure:
            raise self._failure
        return int(
            options.once
            and not service.status_publisher.current.is_passive
            and service.status_publisher.current.unresolved_faults != ()
        )

    def _open_port(self) -> tuple[Port, StateFileStore]:
        guid, event_log = self._loaded.config.options.guid, self._event_log
        if self._daemon_options.simulated_fabric:
            self._simulator, simulated_port = open_simulated_port(self._daemon_options.simulated_fabric, guid)
            return simulated_port, StateFileStore(None, event_log)
        loop = asyncio.get_running_loop()

        def handle_port_loss(error: OperatorError) -> None:
            loop.call_soon_threadsafe(self._stop_on_port_loss, error)

        port = open_local_port(guid or None, event_log, handle_port_loss)
        event_log.format_recent_mads = port.format_recent_mads
        event_log.log_info(f"ibweave is running on {port.name}, GUID {port.guid:#018x}")
        return port, StateFileStore(claim_state_directory(port.guid, event_log, self._cleanup), event_log)

    async def _run_service(self, service: Service) -> None:
        dump_scheduler, status_publisher = DumpScheduler(service), service.status_publisher
        status_publisher.listeners.append(lambda: systemd.notify_status(status_publisher.current.format_summary()))
        coroutines = [
            self._run_until_port_error(service),
            dump_scheduler.run(),
            systemd.feed_watchdog(),
            self._run_post_startup_work(service),
            self._monitor_log_errors(),
        ]
        coroutines.append(self._reload_on_request(service))
        async with asyncio.TaskGroup() as group:
            tasks = [
                group.create_task(coroutine)
                for coroutine in (*coroutines, *(factory(service) for factory in self._daemon_options.background_tasks))
            ]
            await self._stop_requested.wait()
            systemd.notify_stopping()
            if not self._failure:
                dump_scheduler.capture_state()  # the handover clears the SA's database
                await asyncio.wait([group.create_task(service.sm.step_down())], timeout=STEP_DOWN_TIMEOUT_S)
                await dump_scheduler.write_final_dumps()
            for task in tasks:
                task.cancel()

    async def _run_until_port_error(self, service: Service) -> None:
        try:
            await service.run()
        except* OperatorError as errors:  # IsSM could not be set
            self._failure = cast("OperatorError", errors.exceptions[0])
            self._stop_requested.set()

    async def _run_post_startup_work(self, service: Service) -> None:
        await service.wait_for_first_report()
        tune_garbage_collector()
        if self._loaded.config.options.once:
            async with self._reload_lock:
                self._stop_requested.set()
            return
        await preload_kernels(service.sm.config, self._event_log)
        while not self._daemon_options.simulated_fabric:
            await asyncio.sleep(LOCAL_PORT_CHECK_INTERVAL_S)  # a second instance gets time to start
            unmanaged_ports = await asyncio.to_thread(list_unmanaged_ports, service.port.guid)
            alarms = {port.guid: Alarm(f"{port} has a link, but no SM has made it Active") for port in unmanaged_ports}
            self._event_log.set_active_alarms(error_codes.UNMANAGED_PORT, alarms)

    async def _monitor_log_errors(self) -> None:
        """A log cannot report its own failure, but syslog, the terminal and `ibweave status` can."""
        while True:
            await asyncio.sleep(LOG_CHECK_INTERVAL_S)
            failures = self._log.get_write_errors().items()
            alarms = {path: Alarm(f"{path} is losing lines ({error.strerror})") for path, error in failures}
            self._event_log.set_active_alarms(error_codes.LOG_FAILED, alarms)

    async def _reload_on_request(self, service: Service) -> None:
        """Any number of SIGHUPs during a reload cause exactly one more."""
        while await self._reload_requested.wait():
            self._reload_requested.clear()
            try:
                async with self._reload_lock:
                    await self._reload_config(service)
            except Exception as error:
                self._event_log.log_internal_error("reloading the configuration", error)
            await asyncio.sleep(MIN_RELOAD_INTERVAL_S)

    async def _reload_config(self, service: Service) -> None:
        daemon_options, previous = self._daemon_options, self._loaded.config
        self._loaded = await run_in_daemon_thread(
            lambda: load_configuration(daemon_options.config_path, daemon_options.flags, previous)
        )
        self._log_config_warnings()
        config = self._loaded.config
        if config is previous:
            return
        changed_files = [
            name
            for name in ("partitions", "qos", "names", "routing")
            if getattr(config, name) != getattr(previous, name)
        ]
        changes = find_changed_keys(previous.options, config.options) + changed_files
        self._event_log.publish(ConfigReloaded(tuple(changes)))
        self._log.set_flags(config.options.log_flags)
        service.set_config(config)

    def _log_config_warnings(self) -> None:
        for warning in self._loaded.warnings:
            self._event_log.log_problem(warning.code, warning.text, warning.text)

    def _stop_on_port_loss(self, error: OperatorError) -> None:
        self._event_log.log_problem(error_codes.PORT_LOST, error.cause)
        self._failure = error
        self._stop_requested.set()
