"""Lists the local RDMA ports through libibumad, and selects the SM port."""

import ctypes
from dataclasses import dataclass
from functools import cache

from ibweave.util.errors import OperatorError
from ibweave.util.formatting import format_guid
from ibweave.wire.smp import Capability, NodeType, PhysicalState, PortState

LIBRARY = "libibumad.so.3"
MAX_DEVICES = 128
MAX_PORTS = 10

_Name = ctypes.c_char * 20


class UmadPort(ctypes.Structure):
    """umad_port_t."""

    _fields_ = (
        ("device", _Name),
        ("number", ctypes.c_int),
        ("lid", ctypes.c_uint),
        ("lmc", ctypes.c_uint),
        ("sm_lid", ctypes.c_uint),
        ("sm_sl", ctypes.c_uint),
        ("state", ctypes.c_uint),
        ("physical_state", ctypes.c_uint),
        ("rate", ctypes.c_uint),
        ("capabilities", ctypes.c_uint32.__ctype_be__),
        ("gid_prefix", ctypes.c_uint64.__ctype_be__),
        ("guid", ctypes.c_uint64.__ctype_be__),
        ("pkey_count", ctypes.c_uint),
        ("pkeys", ctypes.c_void_p),
        ("link_layer", _Name),
    )


class UmadDevice(ctypes.Structure):
    """umad_ca_t."""

    _fields_ = (
        ("name", _Name),
        ("node_type", ctypes.c_uint),
        ("port_count", ctypes.c_int),
        ("versions", ctypes.c_char * 80),
        ("node_guid", ctypes.c_uint64),
        ("system_guid", ctypes.c_uint64),
        ("ports", ctypes.POINTER(UmadPort) * MAX_PORTS),
    )


@dataclass(frozen=True)
class LocalPort:
    device: str
    number: int
    guid: int
    is_infiniband: bool
    sends_smps: bool  # false on virtual functions, and on the GSI half of a split device
    link_up: bool
    disabled: bool
    active: bool

    @property
    def name(self) -> str:
        return f"{self.device} port {self.number}"

    def __str__(self) -> str:
        return f"{self.name} ({format_guid(self.guid)})"


@cache
def load_libibumad() -> ctypes.CDLL:
    try:
        return ctypes.CDLL(LIBRARY, use_errno=True)
    except OSError as error:
        raise OperatorError(
            f"{LIBRARY} cannot be loaded ({error})",
            "Install libibumad3 (Debian, Ubuntu) or libibumad (Red Hat, SUSE), or try `ibweave run --sim`",
        ) from error


def list_local_ports() -> list[LocalPort]:
    """Return every local port, including Ethernet ports, sorted by device name and port number."""
    library = load_libibumad()
    names = (_Name * MAX_DEVICES)()
    ports: list[LocalPort] = []
    for name in names[: max(library.umad_get_cas_names(names, MAX_DEVICES), 0)]:
        device = UmadDevice()
        if library.umad_get_ca(name.value, ctypes.pointer(device)) == 0:  # without devices, it lists a dummy CA
            ports += (_convert_port(port.contents, device.node_type) for port in device.ports if port)
            library.umad_release_ca(ctypes.pointer(device))
    return ports


def _convert_port(port: UmadPort, node_type: int) -> LocalPort:
    return LocalPort(
        device=port.device.decode(errors="replace"),
        number=port.number,
        guid=port.guid,
        is_infiniband=port.link_layer in (b"InfiniBand", b"IB"),
        sends_smps=not port.capabilities & Capability.SM_DISABLED,
        link_up=port.state > PortState.DOWN or node_type == NodeType.SWITCH,  # switch port 0 has no physical link
        disabled=port.physical_state == PhysicalState.DISABLED,
        active=port.state >= PortState.ACTIVE,
    )


def list_unmanaged_ports(sm_port_guid: int) -> list[LocalPort]:
    """Return the InfiniBand ports other than `sm_port_guid` whose link is up, but which no SM has activated."""
    ports = [port for port in list_local_ports() if port.is_infiniband and port.link_up]
    managed_guids = {sm_port_guid} | {port.guid for port in ports if port.active}
    return list({port.guid: port for port in ports if port.guid not in managed_guids}.values())


def select_port(ports: list[LocalPort], guid: int | None) -> tuple[LocalPort, LocalPort]:
    """Return the SMI port (for SMPs) and the GSI port (for all other MADs).

    They are the same port, except on multi-plane HCAs. These expose each GUID on an SMI-only device,
    once per plane, and again on a regular device that cannot send SMPs.
    """
    if not ports:
        raise OperatorError(
            "This machine has no InfiniBand device",
            "Check that `ibstat` lists the HCA and that its driver is loaded, or try `ibweave run --sim`",
        )
    matching_ports = [port for port in ports if not guid or port.guid == guid]
    if guid and not matching_ports:
        raise OperatorError(
            f"No local port has the GUID {format_guid(guid)}", f"Set -g to one of {_format_ports(ports)}"
        )
    if not (ib_ports := [port for port in matching_ports if port.is_infiniband]):
        raise OperatorError(
            f"The link layer is Ethernet on {_format_ports(matching_ports)}",
            "RoCE needs no subnet manager; for InfiniBand, change the port's link type, for example with mlxconfig",
        )
    if not (smi_ports := [port for port in ib_ports if port.sends_smps]):
        raise OperatorError(
            f"Subnet management is disabled on {_format_ports(ib_ports)}",
            "Use a physical function, not a virtual one; a multi-plane HCA needs `rdma dev add NAME type SMI "
            "parent DEVICE`",
        )
    if not (linked_ports := [port for port in smi_ports if port.link_up]):
        if all(port.disabled for port in smi_ports):
            raise OperatorError(f"The link is disabled on {_format_ports(smi_ports)}", "Enable it with `ibportstate`")
        raise OperatorError(
            f"The link is down on {_format_ports(smi_ports)}",
            "Check the cable, and that the remote port is powered and enabled",
        )
    smi = linked_ports[0]
    return smi, next((port for port in ib_ports if port.guid == smi.guid and not port.sends_smps), smi)


def _format_ports(ports: list[LocalPort]) -> str:
    return ", ".join(map(str, ports))
