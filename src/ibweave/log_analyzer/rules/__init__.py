"""The log analyzer's rule table, assembled from one module per topic."""

from ibweave.log_analyzer.parsing.message_patterns import MessagePattern
from ibweave.log_analyzer.rules import devices, mad_errors, routing, sa_clients, startup
from ibweave.log_analyzer.rules.rule import Rule
from ibweave.log_analyzer.rules.state_changes import CONTEXT_MESSAGES

RULES = (*mad_errors.RULES, *startup.RULES, *devices.RULES, *routing.RULES, *sa_clients.RULES)
RULES_BY_MESSAGE: dict[MessagePattern, list[Rule]] = {
    message: [rule for rule in RULES if rule.message is message]
    for message in (each.message for each in RULES)
    if message
}
MESSAGES = tuple(
    dict.fromkeys(
        [
            *CONTEXT_MESSAGES,
            *RULES_BY_MESSAGE,
            *(continuation for message in RULES_BY_MESSAGE for continuation in message.continuations),
        ]
    )
)
