"""The context of every endpoint handler: access to the running SM from the API thread."""

import asyncio
import time
from collections.abc import Coroutine
from http import HTTPStatus
from typing import TYPE_CHECKING, Any, Protocol

from ibweave.api.credentials import Credentials
from ibweave.api.topology_view import LinkTracker, TopologyView
from ibweave.util.errors import OperatorError
from ibweave.util.formatting import format_guid

if TYPE_CHECKING:
    from ibweave.events import EventLog
    from ibweave.perfmgr.poller import PerfManager
    from ibweave.runtime_config.config import RuntimeConfig
    from ibweave.sa.server import SaServer
    from ibweave.sim.simulator import Simulator
    from ibweave.sm.status import SmStatus
    from ibweave.sm.subnet_manager import SubnetManager
    from ibweave.storage.state_files import StateFileStore


class SmService(Protocol):
    """An SM and its associated services."""

    sm: SubnetManager
    sa: SaServer
    perfmgr: PerfManager
    event_log: EventLog
    store: StateFileStore
    runtime_config: RuntimeConfig
    simulator: Simulator | None


class ApiError(OperatorError):
    """An error with its HTTP status. Any other `OperatorError` maps to 400 Bad Request."""

    def __init__(self, status: HTTPStatus, cause: str, remedy: str) -> None:
        super().__init__(cause, remedy)
        self.status = status


class ApiContext:
    """Must be constructed in the SM's event loop."""

    def __init__(self, service: SmService, credentials: Credentials, url: str | None = None) -> None:
        self.service, self.credentials, self.url = service, credentials, url
        self.sm = service.sm
        self.status_publisher = service.sm.status_publisher
        self.event_log = service.event_log
        self.runtime_config = service.runtime_config
        self.start_time = time.monotonic()
        self.change_lock = asyncio.Lock()  # used in the SM's event loop, to serialise changes
        self._loop = asyncio.get_running_loop()
        self._link_tracker = LinkTracker(self.status_publisher, self.sm.get_known_peers)
        self._topology_view: TopologyView | None = None

    async def run_in_sm_loop[Result](self, coroutine: Coroutine[Any, Any, Result]) -> Result:
        """Run `coroutine` in the SM's event loop. It runs to completion even if the client disconnects."""
        return await asyncio.shield(asyncio.wrap_future(asyncio.run_coroutine_threadsafe(coroutine, self._loop)))

    def get_topology_view_or_none(self, sm_status: SmStatus | None = None) -> TopologyView | None:
        """Return the view of `sm_status`, by default of the current status."""
        if not (snapshot := (sm_status or self.status_publisher.current).snapshot):
            self._topology_view = None
            return None
        view, peers = self._topology_view, self._link_tracker.get_peers(snapshot)
        if not (view and view.snapshot is snapshot and view.peers is peers):
            view = self._topology_view = TopologyView(snapshot, peers, view)
        return view

    def get_topology_view(self, sm_status: SmStatus | None = None) -> TopologyView:
        if topology_view := self.get_topology_view_or_none(sm_status):
            return topology_view
        raise self.create_unavailable_error()

    def create_unavailable_error(self) -> ApiError:
        sm_status = self.status_publisher.current
        if sm_status.is_passive:
            master_location = f" at {format_guid(sm_status.master_guid)}" if sm_status.master_guid else ""
            return ApiError(
                HTTPStatus.SERVICE_UNAVAILABLE,
                "This SM is not the master",
                f"Send the request to the master{master_location}",
            )
        return ApiError(HTTPStatus.SERVICE_UNAVAILABLE, "The subnet is not up yet", "See `ibweave status`")

    def create_page_link(self) -> str:
        if not self.url:
            raise ApiError(
                HTTPStatus.CONFLICT, "This SM has no TCP listener for the page", "Start it with --listen 8080"
            )
        return f"{self.url}#ticket={self.credentials.tickets.issue_secret()}"
