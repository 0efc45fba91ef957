from tests.api.support import start_subnet_with_api
from tests.support.route_quality import compare_with_fresh_routes
from tests.support.subnet import simulated


@simulated
async def test_rebalance_restores_the_fresh_tables_after_maintenance():
    subnet, api = await start_subnet_with_api("fattree2 8")
    balanced = {"state": "balanced", "max_link_load_ratio": 1, "bisection_ratio": 1, "reason": None}
    assert (await api.get("/v1/status"))["route_quality"] == balanced
    await api.post("/v1/drain", target="spine0")
    await api.post("/v1/undrain", target="spine0")
    assert (await api.get("/v1/status"))["route_quality"]["state"] == "pending"
    assert not compare_with_fresh_routes(subnet).has_fresh_tables

    response = (await api.post("/v1/rebalance")).json
    assert response["blocks_changed"] > 0
    assert response["route_quality"] == balanced
    assert compare_with_fresh_routes(subnet).has_fresh_tables
    assert (await api.post("/v1/rebalance")).json["blocks_changed"] == 0


@simulated
async def test_drain_reports_the_capacity_that_all_drains_leave():
    _, api = await start_subnet_with_api("fattree2 8")  # 8 leaves and 4 spines
    capacity = (await api.post("/v1/drain", target="spine0")).json["capacity"]
    assert (capacity["fabric"], capacity["at_worst_switch"]) == (0.75, 0.75)
    capacity = (await api.post("/v1/drain", target="spine1:3")).json["capacity"]
    assert capacity == {"fabric": round(23 / 32, 4), "worst_switch": "leaf2", "at_worst_switch": 0.5}
