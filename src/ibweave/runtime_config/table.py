"""What each kind of entry implements. To add a kind, write a Table and list it in RuntimeConfig."""

from collections.abc import Iterable
from typing import ClassVar, NamedTuple, Protocol

from ibweave.runtime_config.steps import Steps


class Conflict(NamedTuple):
    """Concurrent changes that disagree. It lasts until the operator repeats one of them."""

    text: str
    pkey: int | None = None
    guid: int | None = None  # None if the conflict is about the whole tenant
    drain: tuple[int, int] | None = None
    is_withheld: bool = False  # the port `guid` does not get the P_Key


class Table(Protocol):
    """The decoded entries whose keys are `KIND/...`, with conflicts resolved."""

    kinds: ClassVar[tuple[str, ...]]

    def load_entry(self, key: str, values: frozenset[str | None]) -> None:
        """Take the current values of `key`. Raises ValueError or TypeError, and changes nothing, if malformed."""

    def resolve_entries(self) -> Steps[None]:
        """Do the costly work that follows a series of `load_entry` calls, without changing the effective state."""

    def publish_entries(self) -> bool:
        """Make the resolved entries effective. Returns whether the effective configuration changed."""

    def get_conflicts(self) -> Iterable[Conflict]: ...
