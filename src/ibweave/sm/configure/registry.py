"""Every table that the SM programs. The master loop, the sweep's audit and `--dry-run` iterate over this list."""

from collections.abc import Callable
from typing import Any, NamedTuple

from ibweave.sm.configure.adaptive_routing import AdaptiveRoutingProgrammer
from ibweave.sm.configure.guid_info import GuidInfoProgrammer
from ibweave.sm.configure.lft import LftProgrammer
from ibweave.sm.configure.mft import MftProgrammer
from ibweave.sm.configure.pkeys.programmer import PKeyProgrammer
from ibweave.sm.configure.programmer import ProgrammerList, TableProgrammer
from ibweave.sm.configure.qos.programmer import QosProgrammer
from ibweave.sm.configure.sa_state import SaState
from ibweave.sm.context import SmContext
from ibweave.sm.state.staleness import Staleness
from ibweave.sm.status import StatusPublisher


class SmComponents(NamedTuple):
    """What a factory may pass to its programmer."""

    context: SmContext
    staleness: Staleness
    status_publisher: StatusPublisher
    sa_state: SaState


PROGRAMMER_FACTORIES: list[Callable[[SmComponents], TableProgrammer[Any]]] = [
    lambda sm: PKeyProgrammer(sm.context, sm.staleness),
    lambda sm: AdaptiveRoutingProgrammer(sm.context, sm.status_publisher),
    lambda sm: QosProgrammer(sm.context),
    lambda sm: LftProgrammer(sm.context),  # before the MFT: trees are grafted after the routes have moved
    lambda sm: MftProgrammer(sm.context, sm.sa_state.groups),
    lambda sm: GuidInfoProgrammer(sm.context, sm.status_publisher, sm.sa_state),
]


def create_programmers(components: SmComponents) -> ProgrammerList:
    return ProgrammerList(create(components) for create in PROGRAMMER_FACTORIES)
