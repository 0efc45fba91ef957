"""One `ibweave lab`, from power-on to the exit status of its command."""

import asyncio
import signal
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from logging import Logger

from ibweave.config.configuration import Configuration
from ibweave.daemon.simulated_port import open_simulated_port
from ibweave.emulation.commands import SCRIPTS, LabCommands
from ibweave.emulation.hosts import LabHost, format_hosts_file, select_interface_pair, start_hosts
from ibweave.emulation.namespaces import Namespaces
from ibweave.emulation.subnet_managers import LabSubnetManagers
from ibweave.emulation.tun import TunHost
from ibweave.events import LogEntry
from ibweave.events.sinks import LogSinks
from ibweave.fabric.model import Fabric
from ibweave.ipoib.connectivity_diagnosis import diagnose_connectivity
from ibweave.sim.clock import run_virtual
from ibweave.sim.ibsim_server import IbsimServer
from ibweave.util.formatting import format_count
from ibweave.wire.smp import PortState

PING_COMMAND = "ping", "-n", "-c", "3", "-i", "0.2", "-W", "4"  # -W exceeds the SA query timeout
INTERRUPT_GRACE_S = 1.0  # the command also receives SIGINT, and may print a summary before it exits
WELCOME_MESSAGE = """\
You are on {first_host}, one of {hosts} with IPoIB on this fabric. Exiting the shell stops the lab.
  ping -4 {last_host:<12} names are in /etc/hosts; `fabric hosts` lists them
  on {last_host:<17} a shell on that host; or `on {last_host} COMMAND`
  fabric help          disconnect a link, kill the master SM, trace a route"""


@dataclass(frozen=True)
class LabOptions:
    fabric: Fabric
    config: Configuration
    ports: Sequence[int]  # the hosts' CA ports; the command runs on the first
    command: Sequence[str]  # empty for a shell
    ping_ports: tuple[int, int] | None  # used instead of `command`
    socket_name: str | None  # the ibsim socket for an external SM; None starts an internal SM
    print_message: Callable[[str], None]
    show_event: Callable[[str, LogEntry], None]


def run_lab(lab_options: LabOptions) -> int:
    """Run the lab, and return the exit status of its command."""
    options = lab_options.config.options
    log = LogSinks(options.log_file, flags=options.log_flags, json_file=options.log_json_file)
    with closing(log), closing(Namespaces()) as namespaces:
        return run_virtual(_run_until_signal(lab_options, namespaces, log.logger), paced=True)


async def _run_until_signal(lab_options: LabOptions, namespaces: Namespaces, logger: Logger) -> int:
    loop = asyncio.get_running_loop()
    received_signals = list[int]()
    with ExitStack() as cleanup:
        session_task = asyncio.create_task(_Session(lab_options, namespaces, logger).run(cleanup))

        def handle_signal(signal_number: int) -> None:
            received_signals.append(signal_number)
            delay_s = INTERRUPT_GRACE_S if signal_number == signal.SIGINT else 0
            loop.call_later(delay_s, session_task.cancel)

        for signal_number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            loop.add_signal_handler(signal_number, handle_signal, signal_number)
        await asyncio.wait([session_task])
    if session_task.cancelled() or (received_signals and session_task.exception()):
        return 128 + received_signals[-1]
    return session_task.result()


class _Session:
    def __init__(self, lab_options: LabOptions, namespaces: Namespaces, logger: Logger) -> None:
        self._options = lab_options
        self._namespaces = namespaces
        self._sim, port = open_simulated_port(lab_options.fabric, lab_options.config.options.guid)
        self._sm_port = port.index
        self._managers = LabSubnetManagers(self._sim, lab_options.config, logger, lab_options.show_event)

    async def run(self, cleanup: ExitStack) -> int:
        await self._namespaces.check_support()  # fail before the bring-up, which can be slow
        await self._bring_up_subnet(cleanup)
        hosts = start_hosts(self._sim, self._options.ports)
        await self._wait_until_joined(hosts)
        listener = await self._namespaces.install_files(SCRIPTS | {"hosts": format_hosts_file(hosts)})
        console = await asyncio.start_unix_server(
            LabCommands(self._sim, hosts, self._managers).handle_connection, sock=listener
        )
        cleanup.callback(console.close)
        tun_hosts = [TunHost(self._namespaces, host.name, host.interfaces) for host in hosts]
        for tun_host in tun_hosts:
            await tun_host.open()
        await self._wait_until_joined(hosts)
        sync_tasks = [asyncio.create_task(tun_host.sync_settings_forever()) for tun_host in tun_hosts]
        command = asyncio.create_task(self._run_ping(hosts) if self._options.ping_ports else self._run_command(hosts))
        done, _ = await asyncio.wait([command, *sync_tasks], return_when=asyncio.FIRST_COMPLETED)
        return done.pop().result() or 0  # a sync task finishes only with an exception

    async def _bring_up_subnet(self, cleanup: ExitStack) -> None:
        if self._options.socket_name is None:
            await self._managers.start_on_port(self._sm_port)
            return
        cleanup.callback(IbsimServer(self._sim, self._options.socket_name, self._options.print_message).close)
        self._options.print_message(
            f"Simulator ready on socket {self._options.socket_name!r}. Waiting for a subnet manager."
        )
        while any(self._sim.hardware.get_port_state(port) != PortState.ACTIVE for port in self._options.ports):
            await asyncio.sleep(0.05)

    async def _wait_until_joined(self, hosts: list[LabHost]) -> None:
        for host in hosts:
            for interface in host.interfaces.values():
                await interface.groups.joins_attempted.wait()
        await self._managers.wait_until_idle()

    async def _run_command(self, hosts: list[LabHost]) -> int:
        first_host = hosts[0].name
        if self._options.command:
            return await self._namespaces.run_command(first_host, *self._options.command)
        self._options.print_message(
            WELCOME_MESSAGE.format(
                first_host=first_host, last_host=hosts[-1].name, hosts=format_count(len(hosts), "host")
            )
        )
        return await self._namespaces.run_shell(first_host)

    async def _run_ping(self, hosts: list[LabHost]) -> int:
        by_port = {host.ca_port.port: host for host in hosts}
        source_host, destination_host = (by_port[port] for port in self._options.ping_ports or ())
        source, destination = select_interface_pair(source_host, destination_host)
        address = str(destination.settings.addresses[0].ip)
        if await self._namespaces.run_command(source_host.name, *PING_COMMAND, address) == 0:
            return 0
        failure = (
            diagnose_connectivity(source, destination) or "the fault was transient; both directions are now reachable"
        )
        self._options.print_message(f"No ping reply from {destination_host.name}: {failure}.")
        return 1
