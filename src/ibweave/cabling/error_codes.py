"""Error codes for the cabling plan of a running SM."""

from ibweave.events.error_code import ErrorCode, Severity

MISWIRED = ErrorCode(
    240, Severity.WARNING, "Link contradicts the cabling plan", "Move the cable, or correct the plan and reload."
)
BELOW_PLANNED_RATE = ErrorCode(
    241, Severity.WARNING, "Link is below its planned rate", "Reseat or replace the cable, and check both ports."
)
INVALID_PLAN = ErrorCode(
    242,
    Severity.WARNING,
    "The cabling plan is invalid",
    "Correct cabling_plan_file and reload. `ibweave compare` lists every invalid row.",
)
