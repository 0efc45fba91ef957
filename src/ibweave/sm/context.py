"""What a stage needs to send SMPs and handle their replies.

State that only some stages use is not here: it is an argument of those stages.
"""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass

from ibweave.config.configuration import Configuration
from ibweave.config.options import Options
from ibweave.events import EventLog
from ibweave.fabric.model import Fabric
from ibweave.sm.quarantine import Quarantine
from ibweave.sm.smp.client import SmpClient
from ibweave.sm.smp.mkey_store import MKeyStore
from ibweave.sm.state.fabric_state import FabricState


@dataclass(frozen=True, slots=True)
class SmContext:
    get_config: Callable[[], Configuration]  # a reload replaces the configuration
    event_log: EventLog
    fabric_state: FabricState
    m_key_store: MKeyStore
    smp_client: SmpClient
    quarantine: Quarantine
    wakeup_event: asyncio.Event  # set by any task that creates work for the master loop

    @property
    def config(self) -> Configuration:
        return self.get_config()

    @property
    def fabric(self) -> Fabric:
        return self.fabric_state.fabric

    @property
    def options(self) -> Options:
        return self.config.options

    @property
    def local_guid(self) -> int:
        return int(self.fabric.port_guid[self.fabric_state.local_port])

    @property
    def local_lid(self) -> int:
        return int(self.fabric.lid[self.fabric_state.local_port])
