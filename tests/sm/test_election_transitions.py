"""Properties of the election's transition table."""

import pytest

from ibweave.sm.election.transitions import (
    EVENT_BY_CONTROL,
    FAILED_STATES,
    INTERNAL_EVENTS,
    TRANSITIONS,
    ElectionEvent,
    ElectionState,
)
from ibweave.wire.smp import SMControl, SMState

# IBA 14.4.1: the next SMState, by SMState and command. ACKNOWLEDGE changes nothing, and all other pairs are invalid.
NEXT_ROLE_BY_COMMAND = {
    (SMState.STANDBY, SMControl.HANDOVER): SMState.MASTER,
    (SMState.STANDBY, SMControl.DISCOVER): SMState.DISCOVERING,
    (SMState.STANDBY, SMControl.DISABLE): SMState.NOT_ACTIVE,
    (SMState.MASTER, SMControl.HANDOVER): SMState.MASTER,
    (SMState.MASTER, SMControl.DISCOVER): SMState.DISCOVERING,
    (SMState.NOT_ACTIVE, SMControl.STANDBY): SMState.STANDBY,
}
RESULTS_BY_ROLE = {
    SMState.DISCOVERING: {ElectionEvent.MASTER_FOUND, ElectionEvent.NO_MASTER_FOUND},
    SMState.STANDBY: {ElectionEvent.MASTER_LOST},
    SMState.MASTER: {ElectionEvent.LOCAL_LINK_DOWN, ElectionEvent.CONFLICT_ENDED, ElectionEvent.FAILURE_LIMIT_REACHED},
    SMState.NOT_ACTIVE: set(),
}


def find_reachable_states(start, excluded_events=()):
    reached = {start}
    for _ in ElectionState:
        reached |= {
            next_state
            for state in reached
            for event, next_state in TRANSITIONS[state].items()
            if event not in excluded_events
        }
    return reached


def test_every_state_is_reachable_from_every_state():
    for state in ElectionState:
        assert find_reachable_states(state) == set(ElectionState), state


def test_every_event_has_a_transition():
    assert set().union(*TRANSITIONS.values()) == set(ElectionEvent)


def test_every_active_state_can_become_master_without_another_sm():
    for state in ElectionState:
        can_become_master = ElectionState.MASTER in find_reachable_states(
            state, {*EVENT_BY_CONTROL.values(), ElectionEvent.RETRY_DUE}
        )
        assert can_become_master == (state.role != SMState.NOT_ACTIVE) or state is ElectionState.STEPPING_DOWN, state


def test_every_result_of_a_coroutine_has_a_transition():
    for state in ElectionState:
        results = set() if state is ElectionState.STEPPING_DOWN else RESULTS_BY_ROLE[state.role]
        assert results | {ElectionEvent.RETRY_DUE} <= TRANSITIONS[state].keys(), state


def test_internal_events_keep_the_role():
    for state, transitions in TRANSITIONS.items():
        for event in INTERNAL_EVENTS & transitions.keys():
            assert transitions[event].role == state.role, (state, event)


@pytest.mark.parametrize("control", SMControl)
def test_sminfo_commands_follow_iba(control):
    for state, transitions in TRANSITIONS.items():
        next_state = transitions.get(EVENT_BY_CONTROL[control])
        if control == SMControl.ACKNOWLEDGE:
            assert next_state is (None if state.role == SMState.DISCOVERING else state), state
        else:
            assert (next_state and next_state.role) == NEXT_ROLE_BY_COMMAND.get((state.role, control)), state


def test_only_the_master_role_advertises_master():
    assert {state.role for state in ElectionState if state.advertised == SMState.MASTER} == {SMState.MASTER}


def test_a_failed_sm_advertises_not_active_until_it_recovers_or_is_master_again():
    for state in FAILED_STATES:
        assert state.advertised == SMState.NOT_ACTIVE
        for event, next_state in TRANSITIONS[state].items():
            if next_state not in FAILED_STATES:
                assert next_state.advertised == SMState.MASTER or event is ElectionEvent.LOCAL_PORT_RECOVERED


@pytest.mark.parametrize("event", [ElectionEvent.HANDOVER_ACCEPTED, ElectionEvent.EARLY_HANDOVER_ACCEPTED])
def test_an_accepted_handover_ends_the_master_role_even_during_another_handover(event):
    for state in set(ElectionState) - FAILED_STATES:
        if state.role == SMState.MASTER:
            assert TRANSITIONS[state][event].role == SMState.STANDBY, state
