"""The simulator's console commands. Those that ibsim also has accept its command name and port syntax."""

import inspect
import shlex
from collections.abc import Callable

from ibweave.fabric.model import NONE
from ibweave.fabric.name_lookup import resolve_names
from ibweave.sim import checks
from ibweave.sim.path_sls import query_path_sls
from ibweave.sim.simulator import Simulator
from ibweave.util.errors import OperatorError
from ibweave.util.formatting import escape_control_characters
from ibweave.wire.pma import SELECT_ORDER


class Console:
    def __init__(self, sim: Simulator, **extra_commands: Callable[..., object]) -> None:
        """`extra_commands` are keyed by command name. `help` prints each handler's parameters and docstring."""
        self._sim = sim
        self._commands: dict[str, Callable[..., object]] = {
            **extra_commands,
            "unlink": self._disconnect_links,
            "relink": self._reconnect_links,
            "link": self._connect_ports,
            "degrade": self._degrade_link,
            "off": self._power_off_node,
            "on": self._power_on_node,
            "reboot": self._reboot_node,
            "silence": self._make_unresponsive,
            "mend": self._clear_faults,
            "spoil": self._corrupt_lft_entry,
            "lose": self._set_packet_loss,
            "count": self._increment_counter,
            "check": self._check_subnet,
            "help": self._format_help,
        }

    async def execute_line(self, line: str) -> str:
        """Execute `line` and return its output. A comment is echoed, so that a script can detect completion."""
        if not line.strip() or line.lstrip().startswith("#"):
            return escape_control_characters(line.strip())
        try:
            result = self.execute_command(shlex.split(line))
            return str((await result if inspect.isawaitable(result) else result) or "")
        except ValueError:
            return f"Cannot parse {line.strip()[:80]!r}: unterminated quote or escape."
        except OperatorError as error:
            return str(error)

    def execute_command(self, words: list[str]) -> object:
        """Execute the command `words[0]` with the arguments `words[1:]`, and return its result."""
        try:
            command = self._commands[words[0].lower()]
            inspect.signature(command).bind(*words[1:])
        except KeyError, TypeError:
            cause = f"Unknown command or wrong argument count: {shlex.join(words)[:80]!r}"
            raise OperatorError(cause, f"The commands are:\n{self._format_help().removesuffix('.')}") from None
        return command(*words[1:])

    def _disconnect_links(self, port: str) -> None:
        """Disconnect a link, or all links of a node."""
        for port_index in self._resolve_ports(port):
            self._sim.cut(port_index)

    def _reconnect_links(self, port: str) -> None:
        """Reconnect what `unlink` disconnected."""
        for port_index in self._resolve_ports(port):
            if port_index in self._sim.previous_peers:
                self._sim.connect_link(port_index)

    def _connect_ports(self, port: str, remote_port: str) -> None:
        """Connect two ports."""
        self._sim.connect_link(port, remote_port)

    def _degrade_link(self, port: str, lanes: str = "1") -> None:
        """Retrain a link with at most LANES lanes."""
        port_index = self._sim.resolve_port(port)
        if self._sim.fabric.peer[port_index] == NONE:
            raise OperatorError(f"{self._sim.fabric.format_port(port_index)} has no link", "Specify a linked port")
        self._sim.degrade_link(port_index, int(_parse_number(lanes, 12)))

    def _power_off_node(self, node: str) -> None:
        """Power a node off."""
        self._sim.power_off(node)

    def _power_on_node(self, node: str) -> None:
        """Power a node on."""
        self._sim.power_on(node)

    def _reboot_node(self, node: str) -> None:
        """Power a node off and on."""
        self._sim.reboot(node)

    def _make_unresponsive(self, node: str) -> None:
        """Make a node drop all MADs addressed to it."""
        self._sim.silence(node)

    def _clear_faults(self, node: str) -> None:
        """Clear a node's firmware faults."""
        self._sim.clear_faults(node)

    def _corrupt_lft_entry(self, port: str, host: str) -> None:
        """Set a switch's LFT entry for HOST to PORT."""
        fabric = self._sim.fabric
        port_index = self._sim.resolve_port(port)
        if fabric.switch_index[node := int(fabric.port_node[port_index])] == NONE:
            raise OperatorError(f"{fabric.format_port(port_index)} is not a switch port", "Specify one such as leaf3:7")
        lid = int(fabric.lid[fabric.end_port_of[self._sim.resolve_port(host)]])
        self._sim.corrupt_lft_entry(node, lid, int(fabric.port_number[port_index]))

    def _set_packet_loss(self, percent: str) -> None:
        """Drop PERCENT of all packets."""
        self._sim.set_packet_loss(_parse_number(percent.removesuffix("%"), 100) / 100)

    def _increment_counter(self, port: str, counter: str, amount: str) -> None:
        """Add to a port counter, such as symbol_errors."""
        if counter not in SELECT_ORDER:
            raise OperatorError(f"Unknown counter {counter!r}", f"Specify one of {', '.join(SELECT_ORDER)}")
        self._sim.counters.increment(self._sim.resolve_port(port), **{counter: int(_parse_number(amount, 2**64))})

    async def _check_subnet(self) -> str:
        """Verify port states, LIDs, LFTs and MFTs."""
        path_sl, notes = None, []
        if checks.find_credit_loop(self._sim):  # routes with no loop on one VL have none on several
            try:
                path_sl = await query_path_sls(self._sim)
            except OperatorError as error:
                notes = [f"{error.cause}, so the SLs are unknown, and the credit loop assumes one VL."]
        return (
            "\n".join(checks.find_problems(self._sim, path_sl=path_sl) + notes)
            or "Every port is Active and reachable, with no loops."
        )

    def _format_help(self) -> str:
        """List the commands."""
        lines = []
        for name, command in self._commands.items():
            words = map(_format_parameter, inspect.signature(command).parameters.values())
            lines.append(f"  {' '.join([name, *words]):28}{command.__doc__}")
        return "\n".join(lines)

    def _resolve_ports(self, text: str) -> list[int]:
        ports: list[int] = []
        for node, port in resolve_names(self._sim.fabric, text):
            whole_node = port == NONE or not self._sim.fabric.port_number[port]
            ports += self._sim.hardware.get_node_ports(node)[1:] if whole_node else [port]
        return ports


def _format_parameter(parameter: inspect.Parameter) -> str:
    name = parameter.name.upper()
    return name if parameter.default is parameter.empty else f"[{name}]"


def _parse_number(text: str, maximum: float) -> float:
    try:
        if 0 <= (value := float(text)) <= maximum:
            return value
    except ValueError:
        pass
    raise OperatorError(f"{text!r} is out of range", f"Specify a number from 0 to {maximum}")
