"""The commands available inside the lab: `on` runs a program on another host, and `fabric` controls the simulator."""

import asyncio
import inspect
import json
import shlex
import sys
from contextlib import closing, suppress
from dataclasses import asdict

from ibweave.emulation.hosts import LabHost, select_interface_pair
from ibweave.emulation.namespace_helper import NETNS_DIRECTORY, RUNTIME_DIRECTORY
from ibweave.emulation.subnet_managers import LabSubnetManagers
from ibweave.ipoib.connectivity_diagnosis import diagnose_connectivity, get_path_links
from ibweave.sim.console import Console
from ibweave.sim.simulator import Simulator
from ibweave.util.errors import OperatorError
from ibweave.util.formatting import format_list

_CLIENT_SOURCE = f"""
import json, signal, socket, sys
for number in (signal.SIGINT, signal.SIGPIPE):
    signal.signal(number, signal.SIG_DFL)  # exit without a traceback, like other shell tools
lab = socket.socket(socket.AF_UNIX)
lab.connect({str(RUNTIME_DIRECTORY / "console")!r})
lab.sendall(json.dumps(sys.argv[1:] or ["help"]).encode() + b"\\n")
ok, text = json.load(lab.makefile())
if not ok:
    sys.exit(text)
if text:
    print(text)
"""
SCRIPTS = {
    "bin/fabric": f'#!/bin/sh\nexec {shlex.join([sys.executable, "-I", "-S", "-c", _CLIENT_SOURCE])} "$@"\n',
    "bin/on": f"""#!/bin/sh
if [ ! -f "{NETNS_DIRECTORY}/$1" ]; then
    echo "Usage: on HOST [COMMAND...]. The lab's hosts are:" $(ls -v {NETNS_DIRECTORY}) >&2
    exit 2
fi
host=$1
shift
[ $# -gt 0 ] || set -- "${{SHELL:-sh}}"
exec nsenter --net="{NETNS_DIRECTORY}/$host" --uts="{RUNTIME_DIRECTORY}/uts/$host" -- "$@"
""",
}


class LabCommands:
    def __init__(self, sim: Simulator, hosts: list[LabHost], managers: LabSubnetManagers) -> None:
        self._sim = sim
        self._hosts = hosts
        self._console = Console(
            sim,
            hosts=self._format_hosts,
            route=self._format_route,
            counters=self._format_counters,
            start=managers.start_on_host,
            stop=managers.stop_master,
            kill=managers.kill_master,
        )

    async def handle_connection(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Read one `fabric` command from the connection, execute it, and write the reply."""
        with closing(writer), suppress(ValueError, TypeError, IndexError, ConnectionError):
            words = [str(word) for word in json.loads(await reader.readline())]
            try:
                result = self._console.execute_command(words)
                reply = True, await result if inspect.isawaitable(result) else result
            except OperatorError as error:
                reply = False, str(error)
            writer.write(json.dumps(reply).encode())

    def _format_hosts(self) -> str:
        """List the lab's hosts, interfaces and addresses."""
        rows = [
            (
                host.name,
                device,
                f"LID {host.ca_port.port_info.lid}",
                f"P_Key {interface.queue_pair.pkey:#06x}",
                f"MTU {interface.mtu}" if interface.mtu else "no carrier",
                " ".join(str(address.ip) for address in interface.settings.addresses if not address.is_link_local),
            )
            for host in self._hosts
            for device, interface in host.interfaces.items()
        ]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in rows)

    def _format_route(self, host: str, other: str) -> str:
        """List the links between two hosts, and why packets are dropped."""
        source, destination = select_interface_pair(self._find_host(host), self._find_host(other))
        lines = [self._sim.fabric.format_link(port) for port, _ in get_path_links(source, destination)]
        failure = diagnose_connectivity(source, destination)
        return "\n".join([*lines, f"Unreachable: {failure}." if failure else "Reachable in both directions."])

    def _format_counters(self, host: str) -> str:
        """Show a host's interface counters."""
        return "\n".join(
            f"{device} {name} {value}"
            for device, interface in self._find_host(host).interfaces.items()
            for name, value in asdict(interface.statistics).items()
        )

    def _find_host(self, name: str) -> LabHost:
        by_name = {host.name: host for host in self._hosts}
        by_port = {host.ca_port.port: host for host in self._hosts}
        if lab_host := by_name.get(name) or by_port.get(self._sim.resolve_port(name)):
            return lab_host
        raise OperatorError(
            f"{name!r} is not in the lab", f"Specify one of {format_list(by_name)}, or add it with --host"
        )
