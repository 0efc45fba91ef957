"""Saves and replicates the SLs of the layered routing engines, so that a restart or a takeover keeps them."""

import hashlib

from ibweave.events import EventLog
from ibweave.routing.model.result import OLD_SL_RISK, RoutingResult
from ibweave.storage.error_codes import STATE_FILE_CORRUPT
from ibweave.storage.state_files import StateFileStore
from ibweave.util.errors import FileError
lazy from ibweave.routing.model.saved_layers import SavedLayers

FILE_NAME = "path-sls.json"
NO_LAYERS = "{}"  # not empty, because an empty delta means no change


class SlStore:
    """Implements `ReplicatedState`."""

    name = "path_sls"
    is_bidirectional = False

    def __init__(self, store: StateFileStore, event_log: EventLog) -> None:
        self._store = store
        self._event_log = event_log
        self._saved_assignment: object = None
        try:
            self._set_text(store.read_file(FILE_NAME) or NO_LAYERS)
        except FileError as error:
            self._report_corruption(error)

    def load_layers(self) -> SavedLayers | None:
        try:
            return None if self._text == NO_LAYERS else SavedLayers.parse_text(self._text)
        except ValueError as error:
            self._report_corruption(error)
            return None

    def save_routes(self, routes: RoutingResult) -> None:
        """The file is written concurrently with the LFTs, so that a slow disk delays no repair."""
        if routes.vl_assignment and (routes.vl_assignment is self._saved_assignment or not routes.multicast_tree):
            return  # unchanged, or retained by a fallback engine
        text = _format_layers(routes) if routes.vl_assignment else NO_LAYERS
        self._saved_assignment = routes.vl_assignment
        if text != self._text:
            self._schedule_write(text)

    def get_version(self) -> bytes:
        return self._version

    def export_delta(self, remote_version: bytes) -> bytes:
        return b"" if remote_version == self._version else self._text.encode()

    async def import_delta(self, delta: bytes) -> None:
        self._saved_assignment = None
        self._schedule_write(delta.decode())
        if not await self._store.flush(FILE_NAME):
            self._version = b""  # so that the next pull fetches it again
            raise OSError(f"cannot write {self._store.get_path(FILE_NAME)}")

    def _set_text(self, text: str) -> None:
        self._text = text
        self._version = hashlib.sha256(text.encode()).digest()[:8]

    def _schedule_write(self, text: str) -> None:
        self._set_text(text)
        self._store.schedule_write(FILE_NAME, lambda: text)

    def _report_corruption(self, error: Exception) -> None:
        self._set_text(NO_LAYERS)
        text = f"{self._store.get_path(FILE_NAME)} is ignored, and the SLs are reassigned: {error}"
        self._event_log.log_problem(STATE_FILE_CORRUPT, text, FILE_NAME)


def get_takeover_warnings(routes: RoutingResult, saved_layers: SavedLayers | None) -> tuple[str, ...]:
    """Warn of SLs that differ from `saved_layers`, or that may differ because none were saved."""
    if not (saved_layers and routes.vl_assignment and (layers := SavedLayers.from_routes(routes))):
        return routes.get_takeover_warnings()
    if pair_count := layers.count_sl_changes(saved_layers):
        return (f"{routes.engine} changed the saved SL between {pair_count:,} pairs of switches: {OLD_SL_RISK}",)
    return ()


def _format_layers(routes: RoutingResult) -> str:
    layers = SavedLayers.from_routes(routes)
    return layers.format_text() if layers else NO_LAYERS
