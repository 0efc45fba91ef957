"""A simulated fabric in a separate process, and the SMs and tools that run on its nodes.

    with Lab(topology_file, directory) as lab:
        sm = lab.start_opensm("-R", "ftree")
        sm.wait_for_line("SUBNET UP")
        lab.unlink("leaf0", 5)
        sm.wait_for_line("SUBNET UP")
        assert lab.check_fabric().is_clean

A node is specified by its ID in the topology file or by its description. ibsim serves ten clients at
a time, and deadlocks with 512 MADs in flight. Each lab has its own socket, so labs can run concurrently.
"""

import itertools
import json
import re
import subprocess
import sys
import uuid
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

from lab.check_result import CheckResult
from lab.process import LabError, Process, SmProcess
from lab.reference_tools import ReferenceTools, get_reference_tools

ROOT = Path(__file__).resolve().parent.parent
IBWEAVE = Path(sys.executable).with_name("ibweave")

# By default, an SM would read these files from /etc/opensm.
PRIVATE_FILES = {
    "partition_config_file": "partitions.conf",
    "qos_policy_file": "qos-policy.conf",
    "prefix_routes_file": "prefix-routes.conf",
}
NODE = re.compile(r'^(Switch|Ca|Hca|Rt)\s*(\d+)\s*"([^"]+)"(?:\s*#\s*"([^"]*)")?.*\n((?:\[.*\n?)*)', re.M)

Argument = str | Path


class Lab:
    def __init__(
        self, topology: Path, directory: Path, server: Sequence[Argument] | None = None, timeout_s: float = 60
    ) -> None:
        """`server` implements ibsim's protocol and console. The topology file is appended as its last argument."""
        self.topology = topology.resolve()
        self.directory = directory.resolve()
        self.timeout_s = timeout_s
        self.reference_tools: ReferenceTools = get_reference_tools()
        self._nodes = NODE.findall(topology.read_text(errors="replace"))
        self._id_by_description = {description: node for _, _, node, description, _ in reversed(self._nodes)}
        self.switches = [node for node_type, _, node, _, _ in self._nodes if node_type == "Switch"]
        link_lines_by_ca = {
            node: link_lines for node_type, _, node, _, link_lines in self._nodes if node_type != "Switch"
        }
        # ibsim attaches clients at port 1.
        self.hosts = [node for node, link_lines in link_lines_by_ca.items() if link_lines.startswith("[1]")]
        self.host_port_count = sum(len(link_lines.splitlines()) for link_lines in link_lines_by_ca.values())
        self._socket = f"lab-{uuid.uuid4().hex[:12]}"
        self._serials = itertools.count(1)
        self._stack = ExitStack()
        self._server_command = [*(server or self._build_ibsim_command()), self.topology]

    def __enter__(self) -> Self:
        env = self.reference_tools.build_environment() | {"IBSIM_SOCKNAME": self._socket}
        self.server = Process(self._server_command, self._create_directory("server"), env, self.timeout_s)
        with ExitStack() as stack:
            stack.callback(self.server.kill)
            self.server.wait_for_line("(?i)simulator ready")
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def get_node_id(self, name: str) -> str:
        return self._id_by_description.get(name, name)

    def build_environment(self, host: str | None = None) -> dict[str, str]:
        """Return the environment that attaches a program to `host`, by default the last CA."""
        return self.reference_tools.build_environment() | {
            "LD_PRELOAD": self.reference_tools.preload,
            "IBSIM_SOCKNAME": self._socket,
            "SIM_HOST": self.get_node_id(host or self.hosts[-1]),
            "PYTHONPATH": str(ROOT),
            **dict.fromkeys(("MAD_SPOOL", "OSM_CACHE_DIR", "OSM_TMP_DIR"), str(self.directory)),
        }

    def start_sm(
        self, *command: Argument, host: str | None = None, config: str = "", directory: Path | None = None
    ) -> SmProcess:
        """Start an SM on `host`, by default the first CA. `config` is its opensm.conf text, unless `command` has -F.

        To restart an SM with its saved state, pass its `directory`.
        """
        directory = directory or self._create_directory("manager")
        if "-F" not in command and "--config" not in command:
            private_options = "".join(
                f"{key} {directory / name}\n" for key, name in PRIVATE_FILES.items() if key not in config
            )
            (directory / "opensm.conf").write_text(f"{private_options}{config}\n")
            command = (*command, "-F", directory / "opensm.conf")
        sm = SmProcess(command, directory, self.build_environment(host or self.hosts[0]), self.timeout_s)
        self._stack.callback(sm.kill)
        return sm

    def start_ibweave(self, *flags: Argument, **options: Any) -> SmProcess:
        return self.start_sm(IBWEAVE, "run", *flags, **options)

    def start_opensm(self, *flags: Argument, **options: Any) -> SmProcess:
        return self.start_sm("opensm", "-d2", *flags, **options)  # -d2 flushes each line of the log

    def start(self, *command: Argument, host: str | None = None) -> Process:
        """Start any other program in the background."""
        process = Process(command, self._create_directory("program"), self.build_environment(host), self.timeout_s)
        self._stack.callback(process.kill)
        return process

    def run(self, *command: Argument, host: str | None = None, check: bool = True) -> subprocess.CompletedProcess[str]:
        """Run a tool to completion in the lab's directory."""
        result = subprocess.run(
            command,
            cwd=self.directory,
            env=self.build_environment(host),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=self.timeout_s,
        )
        if check and result.returncode:
            raise LabError(
                f"{command} exited with {result.returncode}:\n{result.stdout[-2000:]}\n{result.stderr[-2000:]}"
            )
        return result

    def run_console_command(self, line: str) -> str:
        """Send `line` to the server's console, and return the command's output."""
        comment = f"#done-{next(self._serials)}."  # the console echoes it
        output_offset = len(self.server.output)
        self.server.popen.stdin.write(f"{line}\n{comment}\n".encode())
        self.server.popen.stdin.flush()
        self.server.wait_until(lambda: comment in self.server.output, f"response to {line!r}")
        return self.server.output[output_offset:].partition(comment)[0]

    def unlink(self, node: str, port: int | None = None) -> None:
        """Disconnect the link at `port`, or by default all links of `node`."""
        self.run_console_command(f"Unlink {self._format_port(node, port)}")

    def relink(self, node: str, port: int | None = None) -> None:
        self.run_console_command(f"ReLink {self._format_port(node, port)}")

    def set_drop_rate(
        self, node: str, port: int | None = None, percent: int = 100, attribute: int | None = None
    ) -> None:
        """Drop `percent` of the MADs that arrive at the node or port, optionally only those with `attribute`."""
        self.run_console_command(f"Error {self._format_port(node, port)} {percent} {attribute or ''}".rstrip())

    def set_counter(self, node: str, port: int, counter: str, value: int) -> None:
        """Set a port counter. `counter` is a name such as "PortCounters.SymbolErrorCounter"."""
        self.run_console_command(f"PerformanceSet {self._format_port(node, port)} {counter}={value}")

    def check_fabric(self, host: str | None = None) -> CheckResult:
        """Read the fabric's state through SMPs, and verify the LIDs, port states and LFTs."""
        result_fields = json.loads(self.run(sys.executable, "-m", "lab.check_fabric", host=host).stdout)
        return CheckResult(**result_fields, missing_hosts=self.host_port_count - result_fields["hosts"])

    def measure_path_queries(self, count: int, by_lid: bool = False, sm: SmProcess | None = None) -> dict[str, float]:
        """Query `count` PathRecords. Return paths_answered, paths_failed, paths_per_s and manager_cpu_s."""
        arguments = str(count), "lid" if by_lid else "gid", str(sm.pid if sm else "self")
        return json.loads(self.run(sys.executable, "-m", "lab.sa_throughput_client", *arguments).stdout)

    def _format_port(self, node: str, port: int | None) -> str:
        return f'"{self.get_node_id(node)}"' + ("" if port is None else f"[{port}]")

    def _create_directory(self, prefix: str) -> Path:
        directory = self.directory / f"{prefix}-{next(self._serials)}"
        directory.mkdir(parents=True)
        return directory

    def _build_ibsim_command(self) -> list[str]:
        ports = sum(int(count) + 1 for _, count, *_ in self._nodes)
        limits = {"-N": len(self._nodes) + 8, "-S": len(self.switches) + 8, "-P": ports + 256, "-L": 0xC000}
        return ["stdbuf", "-oL", "ibsim", "-s", *(f"{flag}{limit}" for flag, limit in limits.items())]
