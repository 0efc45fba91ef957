"""Every state and transition of the SM election (IBA 14.4.1).

Theory of operation
-------------------
IBA defines four values of SMState. An `ElectionState` refines them, and determines two:

    role        which coroutine runs, which SMInfo Sets are valid, and what `ibweave status` shows
    advertised  the SMState in SMInfo, by which the other SMs decide

The two differ during a handover, since a successor that read MASTER would wait for a second one. They also differ
while this SM must not be elected despite its rank: it then advertises NOT_ACTIVE, but still polls the master and
takes over if no other SM does.

The coroutines and the SMInfo handler only produce `ElectionEvent`s. `SmStateMachine.dispatch_event` looks each up in
`TRANSITIONS`, and nothing else changes the state. An event in `INTERNAL_EVENTS` keeps the role, and the running
coroutine continues. Any other event cancels it and starts the coroutine of the next state, even if the role is the
same. A pair that is not in the table changes nothing: an SMInfo Set is rejected, a handover is not started, and the
late result of a handover is ignored.
"""

from enum import Enum, auto

from ibweave.wire.smp import SMControl, SMState


class ElectionState(Enum):
    DISCOVERING = auto()  # reads the fabric and every SMInfo, with no Set
    STANDBY = auto()  # polls the master, or the expected master
    HANDOVER_PENDING = auto()  # the successor accepted while DISCOVERING, so HANDOVER may have to be repeated
    RESIGNED = auto()  # handed over to a lower-ranked SM, which it must not preempt
    NOT_ACTIVE = auto()
    TAKING_OVER = auto()  # acknowledges any handover, and discovers the fabric again
    MASTER = auto()
    HANDING_OVER = auto()  # awaits the reply of a higher-ranked SM to HANDOVER
    RESIGNING = auto()  # awaits the reply of a lower-ranked SM to HANDOVER
    STEPPING_DOWN = auto()  # failed repeatedly as master, and looks for a successor
    FAILED_DISCOVERING = auto()  # these three: stepped down, and defers to every other SM
    FAILED_STANDBY = auto()
    FAILED_NOT_ACTIVE = auto()

    @property
    def role(self) -> SMState:
        return _SM_STATES[self][0]

    @property
    def advertised(self) -> SMState:
        return _SM_STATES[self][1]


class ElectionEvent(Enum):
    # SMInfo Sets from a trusted SM
    HANDOVER_RECEIVED = auto()
    ACKNOWLEDGE_RECEIVED = auto()
    DISABLE_RECEIVED = auto()
    STANDBY_RECEIVED = auto()
    DISCOVER_RECEIVED = auto()
    # From the DISCOVERING role
    MASTER_FOUND = auto()  # or an SM that is expected to become master
    NO_MASTER_FOUND = auto()
    LOCAL_PORT_RECOVERED = auto()  # from the timeouts that made this SM step down
    # From the STANDBY role
    MASTER_LOST = auto()
    HANDOVER_SETTLED = auto()  # the successor is master, accepted a repeated HANDOVER, or timed out
    # From the MASTER role
    FABRIC_DISCOVERED = auto()
    LOCAL_LINK_DOWN = auto()
    CONFLICT_ENDED = auto()  # another master has gone, and may have reconfigured any device
    FAILURE_LIMIT_REACHED = auto()
    # From a handover by this SM
    HANDOVER_STARTED = auto()  # to a higher-ranked SM
    EARLY_HANDOVER_STARTED = auto()  # to a higher-ranked SM that is DISCOVERING, and must still find a master
    RESIGNATION_STARTED = auto()  # to a lower-ranked SM
    HANDOVER_ACCEPTED = auto()
    EARLY_HANDOVER_ACCEPTED = auto()
    HANDOVER_REJECTED = auto()
    SHUTDOWN = auto()  # follows an accepted handover
    # From any role
    RETRY_DUE = auto()  # the delay after an exception has passed


_State = ElectionState
_Event = ElectionEvent

# By state: the role, and the advertised SMState.
_SM_STATES = {
    _State.DISCOVERING: (SMState.DISCOVERING, SMState.DISCOVERING),
    _State.STANDBY: (SMState.STANDBY, SMState.STANDBY),
    _State.HANDOVER_PENDING: (SMState.STANDBY, SMState.STANDBY),
    _State.RESIGNED: (SMState.STANDBY, SMState.NOT_ACTIVE),
    _State.NOT_ACTIVE: (SMState.NOT_ACTIVE, SMState.NOT_ACTIVE),
    _State.TAKING_OVER: (SMState.MASTER, SMState.MASTER),
    _State.MASTER: (SMState.MASTER, SMState.MASTER),
    _State.HANDING_OVER: (SMState.MASTER, SMState.STANDBY),
    _State.RESIGNING: (SMState.MASTER, SMState.NOT_ACTIVE),
    _State.STEPPING_DOWN: (SMState.MASTER, SMState.NOT_ACTIVE),
    _State.FAILED_DISCOVERING: (SMState.DISCOVERING, SMState.NOT_ACTIVE),
    _State.FAILED_STANDBY: (SMState.STANDBY, SMState.NOT_ACTIVE),
    _State.FAILED_NOT_ACTIVE: (SMState.NOT_ACTIVE, SMState.NOT_ACTIVE),
}

FAILED_STATES = {_State.STEPPING_DOWN, _State.FAILED_DISCOVERING, _State.FAILED_STANDBY, _State.FAILED_NOT_ACTIVE}

EVENT_BY_CONTROL: dict[int, ElectionEvent] = {
    SMControl.HANDOVER: _Event.HANDOVER_RECEIVED,
    SMControl.ACKNOWLEDGE: _Event.ACKNOWLEDGE_RECEIVED,
    SMControl.DISABLE: _Event.DISABLE_RECEIVED,
    SMControl.STANDBY: _Event.STANDBY_RECEIVED,
    SMControl.DISCOVER: _Event.DISCOVER_RECEIVED,
}

INTERNAL_EVENTS = {
    _Event.ACKNOWLEDGE_RECEIVED,
    _Event.LOCAL_PORT_RECOVERED,
    _Event.HANDOVER_SETTLED,
    _Event.FABRIC_DISCOVERED,
    _Event.FAILURE_LIMIT_REACHED,
    _Event.HANDOVER_STARTED,
    _Event.EARLY_HANDOVER_STARTED,
    _Event.RESIGNATION_STARTED,
    _Event.HANDOVER_REJECTED,
}

_STANDBY_TRANSITIONS = {
    _Event.HANDOVER_RECEIVED: _State.TAKING_OVER,
    _Event.DISABLE_RECEIVED: _State.NOT_ACTIVE,
    _Event.DISCOVER_RECEIVED: _State.DISCOVERING,
    _Event.MASTER_LOST: _State.DISCOVERING,
    _Event.RETRY_DUE: _State.DISCOVERING,
    _Event.SHUTDOWN: _State.NOT_ACTIVE,
}

_MASTER_TRANSITIONS = {
    _Event.HANDOVER_RECEIVED: _State.TAKING_OVER,
    _Event.DISCOVER_RECEIVED: _State.DISCOVERING,
    _Event.LOCAL_LINK_DOWN: _State.DISCOVERING,
    _Event.CONFLICT_ENDED: _State.TAKING_OVER,
    _Event.RETRY_DUE: _State.TAKING_OVER,
    _Event.FAILURE_LIMIT_REACHED: _State.STEPPING_DOWN,
    _Event.HANDOVER_ACCEPTED: _State.STANDBY,
    _Event.EARLY_HANDOVER_ACCEPTED: _State.HANDOVER_PENDING,
}

TRANSITIONS: dict[ElectionState, dict[ElectionEvent, ElectionState]] = {
    _State.DISCOVERING: {
        _Event.MASTER_FOUND: _State.STANDBY,
        _Event.NO_MASTER_FOUND: _State.MASTER,
        _Event.HANDOVER_ACCEPTED: _State.STANDBY,  # the reply arrived after this SM left the MASTER role
        _Event.RETRY_DUE: _State.DISCOVERING,
    },
    _State.STANDBY: {
        **_STANDBY_TRANSITIONS,
        _Event.ACKNOWLEDGE_RECEIVED: _State.STANDBY,
    },
    _State.HANDOVER_PENDING: {
        **_STANDBY_TRANSITIONS,
        _Event.ACKNOWLEDGE_RECEIVED: _State.HANDOVER_PENDING,
        _Event.HANDOVER_SETTLED: _State.STANDBY,
    },
    _State.RESIGNED: {
        **_STANDBY_TRANSITIONS,
        _Event.ACKNOWLEDGE_RECEIVED: _State.RESIGNED,
    },
    _State.NOT_ACTIVE: {
        _Event.STANDBY_RECEIVED: _State.STANDBY,
        _Event.ACKNOWLEDGE_RECEIVED: _State.NOT_ACTIVE,
        _Event.RETRY_DUE: _State.DISCOVERING,
    },
    _State.TAKING_OVER: {
        **_MASTER_TRANSITIONS,
        _Event.ACKNOWLEDGE_RECEIVED: _State.TAKING_OVER,
        _Event.FABRIC_DISCOVERED: _State.MASTER,
    },
    _State.MASTER: {
        **_MASTER_TRANSITIONS,
        _Event.ACKNOWLEDGE_RECEIVED: _State.MASTER,
        _Event.HANDOVER_STARTED: _State.HANDING_OVER,
        _Event.RESIGNATION_STARTED: _State.RESIGNING,
        _Event.EARLY_HANDOVER_STARTED: _State.MASTER,
    },
    _State.HANDING_OVER: {
        **_MASTER_TRANSITIONS,
        _Event.ACKNOWLEDGE_RECEIVED: _State.HANDING_OVER,
        _Event.HANDOVER_REJECTED: _State.MASTER,
    },
    _State.RESIGNING: {
        **_MASTER_TRANSITIONS,
        _Event.ACKNOWLEDGE_RECEIVED: _State.RESIGNING,
        _Event.HANDOVER_ACCEPTED: _State.RESIGNED,
        _Event.HANDOVER_REJECTED: _State.MASTER,
    },
    _State.STEPPING_DOWN: {
        _Event.HANDOVER_RECEIVED: _State.TAKING_OVER,
        _Event.ACKNOWLEDGE_RECEIVED: _State.STEPPING_DOWN,
        _Event.DISCOVER_RECEIVED: _State.FAILED_DISCOVERING,
        _Event.HANDOVER_STARTED: _State.STEPPING_DOWN,
        _Event.RESIGNATION_STARTED: _State.STEPPING_DOWN,
        _Event.HANDOVER_ACCEPTED: _State.FAILED_STANDBY,
        _Event.RETRY_DUE: _State.FAILED_DISCOVERING,
    },
    _State.FAILED_DISCOVERING: {
        _Event.MASTER_FOUND: _State.FAILED_STANDBY,
        _Event.NO_MASTER_FOUND: _State.MASTER,
        _Event.LOCAL_PORT_RECOVERED: _State.DISCOVERING,
        _Event.HANDOVER_ACCEPTED: _State.FAILED_STANDBY,
        _Event.RETRY_DUE: _State.FAILED_DISCOVERING,
    },
    _State.FAILED_STANDBY: {
        _Event.HANDOVER_RECEIVED: _State.TAKING_OVER,
        _Event.ACKNOWLEDGE_RECEIVED: _State.FAILED_STANDBY,
        _Event.DISABLE_RECEIVED: _State.FAILED_NOT_ACTIVE,
        _Event.DISCOVER_RECEIVED: _State.FAILED_DISCOVERING,
        _Event.MASTER_LOST: _State.FAILED_DISCOVERING,
        _Event.RETRY_DUE: _State.FAILED_DISCOVERING,
        _Event.SHUTDOWN: _State.FAILED_NOT_ACTIVE,
    },
    _State.FAILED_NOT_ACTIVE: {
        _Event.STANDBY_RECEIVED: _State.FAILED_STANDBY,
        _Event.ACKNOWLEDGE_RECEIVED: _State.FAILED_NOT_ACTIVE,
        _Event.RETRY_DUE: _State.FAILED_DISCOVERING,
    },
}
