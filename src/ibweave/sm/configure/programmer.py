"""The interface of everything that programs a device table, and the order in which the programmers run."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple, Protocol

from ibweave.config.configuration import Configuration
from ibweave.fabric.model import Fabric
from ibweave.routing.verified_routes import VerifiedRoutes
from ibweave.util.arrays import Ints

Report = dict[str, list[str]]  # lines of `--dry-run` output, by topic


class Phase(Enum):
    """The phases of a pass, in order. Within a phase, programmers run in registration order."""

    BEFORE_ROUTING = auto()  # LIDs are assigned
    DURING_ROUTING = auto()  # the routes are unknown; ports are armed afterwards
    AFTER_ROUTING = auto()  # no forwarding table has changed yet
    BEFORE_FORWARDING = auto()  # no entry may move to another port; new ISLs are activated afterwards
    FORWARDING = auto()  # the remaining ports are activated afterwards
    BACKGROUND = auto()  # concurrent with the passes, so that its timeouts delay no repair


@dataclass(frozen=True)
class PassInputs:
    config: Configuration
    fabric: Fabric  # with the PortInfo that the pass has set, or in a dry run would have set
    routes: VerifiedRoutes | None = None  # None before AFTER_ROUTING, and in a subnet without switches


class AuditScope(NamedTuple):
    switches: Ints  # port 0 of each
    end_ports: Ints  # `switches` and their attached CAs
    linked_ports: Ints  # the external ports of `switches` that have a link


class TableProgrammer[Changes](Protocol):
    """Keeps one device table equal to its desired content. Register it in `registry.py`."""

    table_name: str
    read_phase: Phase
    write_phases: tuple[Phase, ...]  # `compute_changes` runs once, at the start of the first

    async def read_current(self, inputs: PassInputs) -> None:
        """Update the programmer's record of what the devices hold. Sends only Gets."""

    def compute_changes(self, inputs: PassInputs) -> Changes | None:
        """Return what `apply_changes` must write, or None to skip it. Pure: it sends and modifies nothing."""

    async def apply_changes(self, changes: Changes, phase: Phase) -> bool:
        """Send the Sets of `phase`, and pass their replies to a `FailurePolicy`. Return False to end the pass."""

    async def describe_changes(self, changes: Changes) -> Report:
        """Describe `changes` for `--dry-run`. Sends only Gets."""

    async def audit(self, scope: AuditScope) -> Ints:
        """Return the ports in `scope` whose table differs from the last Set. Runs concurrently with the passes."""

    def invalidate_ports(self, ports: Ints) -> None:
        """Treat the tables of `ports` as unknown in the next pass."""

    def schedule_retries(self) -> None:
        """Called by each sweep. Only an OPTIONAL table needs it: other failures are retried by their policy."""
        return


class ProgrammerList:
    """The programmers of one master epoch."""

    def __init__(self, programmers: Iterable[TableProgrammer[Any]]) -> None:
        self.members = tuple(programmers)
        self.has_drift = False  # an audit has invalidated ports since the last pass started

    def get_by_type[Programmer](self, programmer_type: type[Programmer]) -> Programmer:
        return next(member for member in self.members if isinstance(member, programmer_type))


class TablePass:
    """One pass over `programmers`. It keeps each one's changes from its first write phase to its last."""

    def __init__(self, programmers: Iterable[TableProgrammer[Any]], inputs: PassInputs) -> None:
        self.inputs = inputs
        self.changes: dict[TableProgrammer[Any], Any] = {}
        self._programmers = tuple(programmers)

    async def plan_phase(self, phase: Phase) -> None:
        """Read and compute what is due in `phase`. Sends only Gets."""
        for programmer in self._programmers:
            if programmer.read_phase is phase:
                await programmer.read_current(self.inputs)
            if programmer.write_phases[0] is phase and (changes := programmer.compute_changes(self.inputs)) is not None:
                self.changes[programmer] = changes

    async def run_phase(self, phase: Phase) -> bool:
        """Plan and write `phase`. Return False if a programmer ended the pass; the next one resumes its work."""
        await self.plan_phase(phase)
        return await self.write_phase(phase)

    async def write_phase(self, phase: Phase) -> bool:
        """Write what `plan_phase` computed. Return False if a programmer ended the pass."""
        for programmer in self._programmers:
            is_due = phase in programmer.write_phases and programmer in self.changes
            if is_due and not await programmer.apply_changes(self.changes[programmer], phase):
                return False
        return True
