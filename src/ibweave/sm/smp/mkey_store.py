"""The M_Keys that ports may have.

A key is written to the file `mkeys` before it is set on any port, and older keys stay there, so a crash during
a key change cannot lock the SM out. `guid2mkey` is OpenSM's database of each port's key. It provides the first
key to try, and lets OpenSM take over the fabric again.
"""

from collections import Counter
from collections.abc import Iterable

from ibweave.storage.state_files import StateFileStore

MAX_CANDIDATES = 4  # each costs one timeout on a port that is unresponsive for another reason


class MKeyStore:
    def __init__(self, store: StateFileStore, lookup: bool = True) -> None:
        """Without `lookup`, guid2mkey is kept up to date, but its keys are not tried."""
        self._store = store
        self._lookup = lookup
        self._key_by_guid = {guid: key for guid, key in store.read_number_rows("guid2mkey", 2) if key}
        self._saved_keys = [key for (key,) in store.read_number_rows("mkeys", 1)]
        self.active_m_key = self._saved_keys[0] if self._saved_keys else 0  # the newest key that is on disk
        self.candidates: list[int] = []
        self.add_candidates(())

    def add_candidates(self, keys: Iterable[int]) -> None:
        """Add `keys`, such as the configured key or another SM's, to those that are tried after a timeout."""
        common_keys = (key for key, _ in Counter(self._key_by_guid.values()).most_common(MAX_CANDIDATES * self._lookup))
        ordered = dict.fromkeys([*keys, *self.candidates, *self._saved_keys, *common_keys])
        self.candidates = [key for key in ordered if key][:MAX_CANDIDATES]
        if not set(self.candidates) <= set(self._saved_keys):
            self._save_keys([self.active_m_key, *self.candidates])

    async def activate_key(self, key: int) -> bool:
        """Make `key` the M_Key to set on ports, unless it cannot be saved first. Return whether the key changed."""
        if key == self.active_m_key:
            return False
        self.add_candidates([key])
        self._save_keys([key, *self.candidates])
        if await self._store.flush("mkeys") or not key:
            self.active_m_key = key
        return self.active_m_key == key

    def guess_key(self, guid: int, default: int) -> int:
        return self._key_by_guid.get(guid, default) if self._lookup else default

    def record_key(self, guids: list[int], key: int) -> None:
        """Record that the ports with `guids` now have `key`."""
        if (key or self._key_by_guid) and any(self._key_by_guid.get(guid, 0) != key for guid in guids):
            self._key_by_guid.update(dict.fromkeys(guids, key))
            self._store.schedule_write("guid2mkey", self._format_guid2mkey, private=True)

    def forget_guids(self, guids: set[int]) -> None:
        if not guids.isdisjoint(self._key_by_guid):
            self._key_by_guid = {guid: key for guid, key in self._key_by_guid.items() if guid not in guids}
            self._store.schedule_write("guid2mkey", self._format_guid2mkey, private=True)

    def _save_keys(self, keys: list[int]) -> None:
        self._saved_keys = list(dict.fromkeys(keys))
        self._store.schedule_write(
            "mkeys", lambda: "".join(f"0x{key:016x}\n" for key in self._saved_keys), private=True
        )

    def _format_guid2mkey(self) -> str:
        return "".join(f"0x{guid:016x} 0x{key:016x}\n\n" for guid, key in self._key_by_guid.items())
