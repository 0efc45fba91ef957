"""The only form in which the SM accepts LFTs for writing. This module does not import Numba."""

from typing import final

from ibweave.fabric.model import Fabric
from ibweave.routing.model.result import RoutingResult
lazy from ibweave.routing.engine_chain import verify_or_raise


@final
class VerifiedRoutes:
    """Routes whose final LFTs passed verification: the constructor raises RoutingError for any others."""

    def __init__(
        self, fabric: Fabric, routes: RoutingResult, previous: RoutingResult | None = None, allow_loops: bool = False
    ) -> None:
        """If `routes` were derived from the verified `previous`, only the rows that differ are read."""
        if not _has_current_verification(routes, allow_loops):
            if previous and not _has_current_verification(previous, allow_loops):
                previous = None
            routes = verify_or_raise(fabric, routes, previous, allow_loops)
        self._fabric = fabric
        self._result = routes

    @property
    def fabric(self) -> Fabric:
        """The fabric that was routed."""
        return self._fabric

    @property
    def result(self) -> RoutingResult:
        return self._result


def _has_current_verification(routes: RoutingResult, allow_loops: bool) -> bool:
    """LFT arrays are copied on write, so a verification of the same array is still valid."""
    verification = routes.verification
    if verification is None or verification.lfts is not routes.lfts:
        return False
    return verification.delivers_all_lids if allow_loops else verification.is_valid
