"""A job as users describe it, by host names, in an API request or a jobs file."""

from pathlib import Path
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from ibweave.fabric.host_list import MAX_LIST_LENGTH, MAX_NAME_LENGTH
from ibweave.fabric.hosts import align_rails, get_rails
from ibweave.fabric.model import NONE, Fabric
from ibweave.fabric.name_lookup import NodeNameIndex, resolve_host_or_node, split_names
from ibweave.routing.jobs.job import MAX_JOB_PORTS, NO_PORT, Flow, Job, Pattern
from ibweave.util.errors import FileError, OperatorError
from ibweave.util.files import read_text

MAX_FLOWS = 16_384

JobName = Annotated[str, Meta(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,63}$(?!\n)")]
HostName = Annotated[str, Meta(max_length=MAX_NAME_LENGTH)]


class FlowSpecification(Struct, forbid_unknown_fields=True):
    """Traffic from one of the job's hosts to another, on each rail. Weights are relative."""

    source: HostName
    destination: HostName
    weight: Annotated[float, Meta(ge=1e-15, le=1e15)] = 1.0


class JobSpecification(Struct, forbid_unknown_fields=True):
    """`hosts` is a host list, or an array of them, in rank order. The default pattern serves both others."""

    name: JobName
    hosts: str | Annotated[list[str], Meta(max_length=MAX_JOB_PORTS)]
    pattern: Literal["default", "ring", "all-to-all"] = "default"
    flows: Annotated[list[FlowSpecification], Meta(max_length=MAX_FLOWS)] = []

    @property
    def host_list(self) -> str:
        return self.hosts if isinstance(self.hosts, str) else ",".join(self.hosts)


def build_job(fabric: Fabric, names: NodeNameIndex, specification: JobSpecification) -> Job:
    """Resolve the host names to port GUIDs. Raises OperatorError."""
    if specification.flows and specification.pattern != "default":
        raise OperatorError(f"Job {specification.name} has both flows and a pattern", "Give only one of them")
    rank_by_port: dict[int, int] = {}
    rank_by_name: dict[str, int] = {}
    hosts: list[list[int]] = []
    for rank, name in enumerate(split_names(fabric, specification.host_list[: MAX_LIST_LENGTH + 1], names)):
        ports = _find_rails(fabric, names, name)
        if not rank_by_port.keys().isdisjoint(ports):
            raise OperatorError(f"{name!r} is already in the host list, by another name", "List each host once")
        hosts.append(ports)
        rank_by_name[name] = rank
        rank_by_port.update(dict.fromkeys(ports, rank))
        _check_port_count(len(rank_by_port))
    _check_port_count(len(hosts) * max(map(len, hosts)))

    def find_rank(name: str) -> int:
        if name not in rank_by_name:
            if (rank := rank_by_port.get(_find_rails(fabric, names, name)[0])) is None:
                raise OperatorError(f"A flow names {name!r}, which is not in the job", "Add it to the host list")
            rank_by_name[name] = rank
        return rank_by_name[name]

    flows = tuple(
        Flow(find_rank(flow.source), find_rank(flow.destination), flow.weight) for flow in specification.flows
    )
    guids = tuple(
        tuple(NO_PORT if port == NONE else int(fabric.port_guid[port]) for port in ports)
        for ports in align_rails(fabric, hosts)
    )
    return Job(specification.name, guids, Pattern.FLOWS if flows else Pattern(specification.pattern), flows)


def read_jobs_file(path: Path, fabric: Fabric) -> tuple[Job, ...]:
    """Read a JSON array of job specifications."""
    try:
        specifications = msgspec.json.decode(read_text(path), type=list[JobSpecification])
    except msgspec.DecodeError as error:
        remedy = 'Write JSON such as [{"name": "a", "hosts": "dgx[01-08]", "pattern": "ring"}]'
        raise FileError(path, None, f"is not a valid jobs file ({error})", remedy) from None
    if not specifications:
        raise FileError(path, None, "has no jobs", "Add at least one")
    names = NodeNameIndex(fabric)
    jobs: dict[str, Job] = {}
    for specification in specifications:
        if specification.name in jobs:
            raise FileError(path, None, f"has two jobs named {specification.name}", "Rename one")
        try:
            jobs[specification.name] = build_job(fabric, names, specification)
        except OperatorError as error:
            raise FileError(path, None, f"job {specification.name}: {error.cause}", error.remedy) from None
    return tuple(jobs.values())


def _find_rails(fabric: Fabric, names: NodeNameIndex, name: str) -> list[int]:
    matches = resolve_host_or_node(fabric, name, names)
    node, port = matches[0]
    if fabric.switch_index[node] != NONE:
        raise OperatorError(f"{name!r} is a switch", "List only hosts in a job")
    rails = get_rails(fabric, [node for node, _ in matches]).tolist()
    if not (ports := [rail for rail in rails if port in (NONE, rail)]):
        raise OperatorError(f"The port GUID of {name!r} is not known", "See `ibweave links --problems`")
    return ports


def _check_port_count(port_count: int) -> None:
    if port_count > MAX_JOB_PORTS:
        raise OperatorError(f"The job has more than {MAX_JOB_PORTS:,} ports", "Split it, or use the default routes")
