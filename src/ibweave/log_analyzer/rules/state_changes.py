"""Informational messages that give the SM state and the context of error messages."""

from ibweave.log_analyzer.parsing.message_patterns import MessagePattern

STARTED = MessagePattern(
    "", "OpenSM 1.|OpenSM 2.|OpenSM 3.|OpenSM 4.|OpenSM 5.|OpenSM 6.|OpenSM Rev|ibweave is running on"
)
STATES = {
    STARTED: "started",
    MessagePattern("", "Entering DISCOVERING state"): "discovering",
    MessagePattern("", "Entering MASTER state"): "master",
    MessagePattern("", "Entering STANDBY state"): "standby",
    MessagePattern("", "Entering NOTACTIVE state|Entering NOT-ACTIVE state"): "inactive",
    MessagePattern("", "SUBNET UP"): "subnet up",
    MessagePattern("", "SUBNET PARTLY UP"): "subnet partly up",
    MessagePattern("", "Exiting SM"): "stopped",
}

SM_PORT = MessagePattern("", "Setting IS_SM on port|Binding to port|Mgmt class 0x...binding to port|Using default GUID")
NEW_PORT = MessagePattern("", "Discovered new port with GUID")
ROUTING_DONE = MessagePattern("", "...tables configured on all switches")
CLEARED = MessagePattern("", "Cleared IW")

ROUTE = MessagePattern("", "Received SMP on a|Received a SMP on a|Directed Path Dump of|SM class trap")
SMP_DUMP = MessagePattern("", "SMP dump")
NOTICE = MessagePattern("", "Reporting Generic Notice|Reporting Urgent Notice|Reporting Security Notice")
STACK_FRAME = MessagePattern("", "#")
SIGNAL = MessagePattern("", "Program received signal|Program terminated with signal")
EXITING = MessagePattern("", "Ignoring received mad - since we are exiting")

CONTEXT_MESSAGES = (
    *STATES,
    SM_PORT,
    NEW_PORT,
    CLEARED,
    ROUTE,
    SMP_DUMP,
    NOTICE,
    STACK_FRAME,
    SIGNAL,
    EXITING,
    ROUTING_DONE,
)
