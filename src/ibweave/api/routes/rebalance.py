"""The endpoint that restores the quality of fresh routes."""

from http import HTTPStatus

from ibweave.api import models
from ibweave.api.context import ApiContext, ApiError
from ibweave.sm.status import SmStatus


async def rebalance_routes(api_context: ApiContext) -> models.RebalanceResult:
    """Converge to the quality of fresh routes now, even if rebalance_routes is FALSE. Responds when it is complete."""
    api_context.get_topology_view()
    block_count = await api_context.run_in_sm_loop(api_context.sm.rebalance_routes())
    if block_count is None:
        cause = "A change of the topology or of the master interrupted rebalancing"
        raise ApiError(HTTPStatus.CONFLICT, cause, "The routes are valid; repeat the request")
    return models.RebalanceResult(block_count, build_quality_record(api_context.status_publisher.current))


def build_quality_record(sm_status: SmStatus) -> models.RouteQuality | None:
    if (quality := sm_status.route_quality) is None:
        return None
    return models.RouteQuality(quality.state, quality.max_link_load_ratio, quality.bisection_ratio, quality.reason)
