"""The ibweave SMs of this subnet, saved in the file `peers` and merged between SMs."""

import struct

from ibweave.sm.replication.states import compute_digest, save_file, unpack_records
from ibweave.storage.state_files import StateFileStore

FILE_NAME = "peers"
MAX_ENTRY_COUNT = 1024

_ENTRY = struct.Struct(">QQ")


class KnownPeers:
    """Each GUID has a generation: odd while the SM is known, even once it is forgotten. The higher one wins a merge."""

    name = "peers"
    is_bidirectional = True

    def __init__(self, store: StateFileStore) -> None:
        self._store = store
        self._generations = {row[0]: row[1] for row in store.read_number_rows(FILE_NAME, 2)}
        self._is_import_saved = True

    def get_guids(self) -> set[int]:
        return {guid for guid, generation in self._generations.items() if generation % 2}

    def set_known(self, guid: int, is_known: bool) -> None:
        generation = self._generations.get(guid, 0)
        if generation % 2 != is_known:
            self._raise_generation(guid, generation + 1)

    async def save_peers(self) -> None:
        """Return once the file is on disk. Raises OSError."""
        await save_file(self._store, FILE_NAME)

    def get_version(self) -> bytes:
        return compute_digest(self._encode_entries()) if self._is_import_saved else b""

    def export_delta(self, remote_version: bytes) -> bytes:
        return b"" if remote_version and remote_version == self.get_version() else self._encode_entries()

    async def import_delta(self, delta: bytes) -> None:
        for guid, generation in unpack_records(_ENTRY, delta):
            self._raise_generation(guid, generation)
        self._is_import_saved = False
        await self.save_peers()
        self._is_import_saved = True

    def _raise_generation(self, guid: int, generation: int) -> None:
        has_capacity = guid in self._generations or len(self._generations) < MAX_ENTRY_COUNT
        if has_capacity and generation > self._generations.get(guid, 0):
            self._generations[guid] = generation
            self._store.schedule_write(FILE_NAME, self._format_file)

    def _encode_entries(self) -> bytes:
        return b"".join(_ENTRY.pack(*entry) for entry in sorted(self._generations.items()))

    def _format_file(self) -> str:
        return "".join(f"0x{guid:016x} {generation}\n" for guid, generation in sorted(self._generations.items()))
