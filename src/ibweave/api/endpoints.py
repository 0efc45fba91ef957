"""The endpoint table, and the OpenAPI document that is generated from the handlers' signatures and docstrings.

A handler takes the ApiContext and at most one struct, which is decoded from the path parameters and the query string
or, for a POST, the JSON body. A synchronous handler may be CPU-intensive, so it is delayed while the SM is busy.

Starlette routes the requests, and msgspec validates them and generates the schemas. Litestar would replace the rest of
this module, but its import takes ten times the CPU time of Starlette's and three times the memory. Every SM pays for
that import, with the GIL held, soon after bring-up.
"""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, get_args, get_origin, get_type_hints

import msgspec

from ibweave.api import models
from ibweave.api.context import ApiContext
from ibweave.api.credentials import Permission
from ibweave.api.routes import (
    control,
    drains,
    export,
    forget,
    jobs,
    metrics,
    partitions,
    peers,
    rebalance,
    status,
    topology,
    ufm,
)


@dataclass(frozen=True)
class Endpoint:
    method: str
    path: str
    handler: Callable[..., Any]
    required_permission: Permission

    @cached_property
    def request_type(self) -> Any:
        parameter_types = [hint for name, hint in get_type_hints(self.handler).items() if name != "return"]
        return parameter_types[1] if len(parameter_types) > 1 else None

    @property
    def response_type(self) -> Any:
        hint = get_type_hints(self.handler)["return"]
        return list[get_args(hint)] if get_origin(hint) is Iterator else hint  # type: ignore[misc]


async def get_openapi_document(_api_context: ApiContext) -> dict[str, Any]:
    """Return this OpenAPI document."""
    components: dict[str, Any] = {}

    def register_schema(hint: Any) -> dict[str, Any]:
        (schema,), new_components = msgspec.json.schema_components([hint], ref_template="#/components/schemas/{name}")
        components.update(new_components)
        return schema

    paths: dict[str, dict[str, Any]] = {}
    for endpoint in ENDPOINTS:
        is_text = endpoint.response_type is export.StreamedBody
        response_content = (
            {"text/plain": {}}
            if is_text
            else {export.JSON_MEDIA_TYPE: {"schema": register_schema(endpoint.response_type)}}
        )

        security: list[dict[str, list[str]]] = [{"token": []}, {"basic": []}]
        if endpoint.required_permission <= Permission.READ:
            security.append({})  # credentials are optional
        operation = paths.setdefault(endpoint.path, {})[endpoint.method.lower()] = {
            "operationId": endpoint.handler.__name__,
            "summary": inspect.getdoc(endpoint.handler),
            "responses": {
                "200": {"description": "Success", "content": response_content},
                "default": {
                    "description": "Error",
                    "content": {export.JSON_MEDIA_TYPE: {"schema": register_schema(models.ErrorResponse)}},
                },
            },
            "security": security,
        }
        if endpoint.request_type:
            register_schema(endpoint.request_type)
            operation.update(_describe_inputs(endpoint, components.pop(endpoint.request_type.__name__)))
    schemes = {"token": {"type": "http", "scheme": "bearer"}, "basic": {"type": "http", "scheme": "basic"}}
    return {
        "openapi": "3.1.0",
        "info": {"title": "ibweave", "version": status.get_version()},
        "paths": paths,
        "components": {"schemas": components, "securitySchemes": schemes},
    }


def _describe_inputs(endpoint: Endpoint, request_schema: dict[str, Any]) -> dict[str, Any]:
    location_by_name = {
        name: "path" if f"{{{name}}}" in endpoint.path else "query" for name in request_schema["properties"]
    }
    parameter_names = [
        name for name, location in location_by_name.items() if location == "path" or endpoint.method != "POST"
    ]
    parameters = [
        {
            "name": name,
            "in": location_by_name[name],
            "required": name in request_schema["required"],
            "schema": request_schema["properties"].pop(name),
        }
        for name in parameter_names
    ]
    request_schema["required"] = [name for name in request_schema["required"] if name not in parameter_names]
    body = (
        {"requestBody": {"content": {export.JSON_MEDIA_TYPE: {"schema": request_schema}}}}
        if request_schema["properties"]
        else {}
    )
    return {"parameters": parameters} | body


ENDPOINTS = (
    Endpoint("GET", "/v1/status", status.get_status, Permission.READ),
    Endpoint("GET", "/v1/events", status.list_events, Permission.READ),
    Endpoint("GET", "/v1/map", topology.get_map, Permission.READ),
    Endpoint("GET", "/v1/nodes", topology.list_nodes, Permission.READ),
    Endpoint("GET", "/v1/links", topology.list_links, Permission.READ),
    Endpoint("GET", "/v1/path", topology.get_path, Permission.READ),
    Endpoint("GET", "/v1/top", topology.get_top_usage, Permission.READ),
    Endpoint("GET", "/v1/groups", topology.list_multicast_groups, Permission.READ),
    Endpoint("GET", "/v1/export/{format}", export.export_topology, Permission.READ),
    Endpoint("GET", "/v1/partitions", partitions.list_partitions, Permission.READ),
    Endpoint("GET", "/v1/partitions/{pkey}", partitions.get_partition, Permission.READ),
    Endpoint("POST", "/v1/partitions/{pkey}/add", partitions.add_members, Permission.CHANGE),
    Endpoint("POST", "/v1/partitions/{pkey}/remove", partitions.remove_members, Permission.CHANGE),
    Endpoint("DELETE", "/v1/partitions/{pkey}", partitions.delete_partition, Permission.CHANGE),
    Endpoint("GET", "/v1/jobs", jobs.list_jobs, Permission.READ),
    Endpoint("POST", "/v1/jobs", jobs.add_job, Permission.CHANGE),
    Endpoint("DELETE", "/v1/jobs/{name}", jobs.remove_job, Permission.CHANGE),
    Endpoint("POST", "/v1/drain", drains.add_drain, Permission.CHANGE),
    Endpoint("POST", "/v1/undrain", drains.remove_drains, Permission.CHANGE),
    Endpoint("POST", "/v1/forget", forget.forget_links, Permission.CHANGE),
    Endpoint("POST", "/v1/rebalance", rebalance.rebalance_routes, Permission.CHANGE),
    Endpoint("POST", "/v1/sweep", control.run_sweep, Permission.CHANGE),
    Endpoint("POST", "/v1/handover", control.hand_over_mastership, Permission.CHANGE),
    Endpoint("POST", "/v1/peers/forget", peers.forget_peer, Permission.CHANGE),
    Endpoint("POST", "/v1/invitation", control.create_page_link, Permission.CHANGE),
    Endpoint("POST", "/v1/session", control.open_session, Permission.NONE),
    Endpoint("POST", "/v1/sim/faults", control.inject_fault, Permission.SIMULATE),
    Endpoint("GET", "/metrics", metrics.get_metrics, Permission.READ),
    Endpoint("GET", "/openapi.json", get_openapi_document, Permission.READ),
    Endpoint("GET", "/ufmRest/app/ufm_version", ufm.get_ufm_version, Permission.READ),
    Endpoint("GET", "/ufmRest/resources/pkeys/", ufm.list_ufm_pkeys, Permission.READ),
    Endpoint("POST", "/ufmRest/resources/pkeys", ufm.add_ufm_guids, Permission.CHANGE),
    Endpoint("POST", "/ufmRest/actions/remove_guids_from_pkey", ufm.remove_ufm_guids, Permission.CHANGE),
)
