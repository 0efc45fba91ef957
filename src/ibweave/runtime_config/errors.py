"""The reasons for which a change is rejected. Nothing is committed in any case."""

from ibweave.util.errors import OperatorError


class ChangeRejectedError(OperatorError):
    """The change exceeds a limit, is unsafe, or contradicts the configuration files."""


class NotFoundError(OperatorError):
    """The change names an entry that does not exist."""


class JobNotFoundError(NotFoundError):
    def __init__(self, name: str) -> None:
        super().__init__(f"Job {name} does not exist", "See `ibweave jobs`")


class PartitionNotFoundError(NotFoundError):
    def __init__(self, pkey: int) -> None:
        super().__init__(f"Partition {pkey:#06x} does not exist", "See `ibweave partitions`")
