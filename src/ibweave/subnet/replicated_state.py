"""The interface of state that is replicated between SMs."""

from typing import Protocol


class ReplicatedState(Protocol):
    """One named part of the replicated state. Versions and deltas are opaque to the transport.

    Two SMs are synchronised in a part when their versions are equal. All calls come from the SM's event loop.
    """

    @property
    def name(self) -> str: ...

    @property
    def is_bidirectional(self) -> bool:
        """Whether the master also imports from standbys. Otherwise deltas only flow from the master."""

    def get_version(self) -> bytes:
        """Return a short description of the content that is on disk."""

    def export_delta(self, remote_version: bytes) -> bytes:
        """Return the changes missing at `remote_version`: empty if there are none, the full state for b""."""

    async def import_delta(self, delta: bytes) -> None:
        """Merge `delta`, and return once it is on disk. Raises ValueError if it is malformed, OSError if unsaved."""
