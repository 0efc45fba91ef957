"""Answers SMInfo Gets, and applies SMInfo Sets from trusted SMs."""

import numpy as np

from ibweave.fabric.model import NONE
from ibweave.sm import error_codes
from ibweave.sm.context import SmContext
from ibweave.sm.discovery.remote_sms import RemoteSmTable, get_required_sender_state
from ibweave.sm.election.state_machine import SmStateMachine
from ibweave.sm.election.transitions import EVENT_BY_CONTROL, INTERNAL_EVENTS, TRANSITIONS
from ibweave.sm.replication.protocol import EXTENSION
from ibweave.sm.replication.replicator import Replicator
from ibweave.util.formatting import format_guid
from ibweave.wire.mad import MadClass, Method, Status
from ibweave.wire.smp import DATA_SIZE, PortInfo, SMControl, SMInfo, Smp, SMState
from ibweave.wire.umad import HEADER_SIZE, Header


def handle_sminfo_request(
    packet: bytes,
    local_info: SMInfo,
    context: SmContext,
    state_machine: SmStateMachine,
    remote_sms: RemoteSmTable,
    replicator: Replicator,
) -> bytes | None:
    """Return the reply, or None if the request fails the M_Key check and must be dropped."""
    smp = Smp(packet[HEADER_SIZE:])
    request = smp.data[Smp.payload.span]
    protection = _get_m_key_protection(context, smp.m_key)
    if protection is not None and (protection >= 2 or smp.method == Method.SET):
        return None

    status = Status.OK
    extension = b""
    if smp.method == Method.SET:
        status = _handle_sminfo_set(smp.modifier, SMInfo(request), context, state_machine, remote_sms)
    elif not protection:
        extension = replicator.handle_get(smp.modifier, request)
    sm_info = local_info.replace(sm_key=0) if protection or status else local_info.data
    payload = (sm_info.ljust(EXTENSION.start, b"\0") + extension).ljust(DATA_SIZE, b"\0")
    return Header.from_packet(packet).pack_for_reply() + smp.replace(
        method=Method.GET_RESPONSE,
        status=status,
        direction=smp.mad_class == MadClass.DIRECTED,
        payload=int.from_bytes(payload),
    )


def _get_m_key_protection(context: SmContext, m_key: int) -> int | None:
    """Return the local M_KeyProtectBits, or None if `m_key` is valid. The port does not check it for SMInfo."""
    local_port = context.fabric_state.local_port
    port = PortInfo(context.fabric.port_info[local_port] if local_port != NONE else bytes(PortInfo.size))
    if not port.m_key or m_key == port.m_key or m_key in context.m_key_store.candidates:
        return None
    return port.m_key_protection


def _handle_sminfo_set(
    control: int, sender: SMInfo, context: SmContext, state_machine: SmStateMachine, remote_sms: RemoteSmTable
) -> Status:
    """Apply the SMInfo Set whose AttributeModifier is `control` (IBA 14.4.1), and return the MAD status."""
    state = state_machine.state.role
    if (state, control) == (SMState.DISCOVERING, SMControl.HANDOVER):
        # ibweave keeps serving until this SM is STANDBY and has replicated its state. OpenSM ignores the status.
        state_machine.has_early_handover |= not remote_sms.get_authentication_error(sender)
        return Status.BUSY

    sender_name = f"SM {format_guid(sender.guid)}"
    expected_state = get_required_sender_state(control)
    event = EVENT_BY_CONTROL.get(control)
    if authentication_error := remote_sms.get_authentication_error(sender):
        reason = f"the sender {authentication_error}"
    elif event is None or event not in TRANSITIONS[state_machine.state]:
        reason = f"not valid in local SMState {state.name}"
    elif sender.state != expected_state:
        reason = f"sender SMState is {sender.state}, expected {expected_state.value} ({expected_state.name})"
    else:
        ports = np.flatnonzero((context.fabric.port_guid == sender.guid) & context.fabric.present)
        if event not in INTERNAL_EVENTS:
            context.event_log.log_info(f"Received SMInfo Set {SMControl(control).name} from {sender_name}")
        state_machine.dispatch_event(event, int(ports[0]) if len(ports) else NONE)
        return Status.OK
    text = f"Rejected SMInfo Set (AttributeModifier {control}) from {sender_name}: {reason}"
    context.event_log.log_problem(error_codes.SMINFO_SET_REJECTED, text)
    return Status.INVALID_FIELD
