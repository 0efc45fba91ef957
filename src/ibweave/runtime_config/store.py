"""The interface of a key/value store for the run-time configuration. A store does not interpret keys or values."""

from collections.abc import Awaitable, Callable, Collection, Mapping
from typing import NamedTuple, Protocol

from ibweave.util.errors import OperatorError

type Values = tuple[str | None, ...]
"""The values of one key, in any order; None is a deletion. Concurrent writes leave one each, which may conflict."""

type Changes = Mapping[str, str | None]
"""New values by key; None deletes the key. Keys and values are printable ASCII, and keys contain no space."""

type Listener = Callable[[Collection[str]], Awaitable[None]]
"""Receives the keys whose values may have changed. No other update starts until it has returned."""


class StoreUnavailableError(OperatorError):
    """The store cannot accept changes now. The API answers 503."""


class Durability(NamedTuple):
    copy_count: int  # disks that are known to hold every committed change
    unreachable: tuple[str, ...] = ()  # names of the known standbys or cluster members that may not


class ConfigStore(Protocol):
    """The constructor loads the entries that are on the local disk. All calls come from the SM's event loop."""

    @property
    def entries(self) -> Mapping[str, Values]:
        """The committed entries. A deleted key is absent, or has the values (None,)."""

    def add_listener(self, listener: Listener) -> None:
        """Call `listener` after each update of `entries`, local or remote, and before `commit` returns."""

    async def commit(self, changes: Changes) -> None:
        """Apply all of `changes` or none, durably. Each replaces all the values that its key has in `entries`.

        Raises OSError if the local disk fails, and StoreUnavailableError if the store is unreachable.
        """

    def get_durability(self) -> Durability:
        """Return how many copies of the committed changes there are now."""

    async def wait_for_copies(self) -> Durability:
        """Return once every reachable replica has the committed changes on disk."""

    async def run(self) -> None:
        """Do the store's background work, if it has any, until cancelled."""
