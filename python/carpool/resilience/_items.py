"""Which items of a bulk call may be sent again."""

import math

from carpool._core.context import ExecutionContext
from carpool.resilience._frame import Frame


def may_resend(context: ExecutionContext | None, result: object) -> bool:
    """Whether the call that ran in `context` allows another attempt for an item with this result.

    Say that it made a step that must happen once, such as a POST. An error that it built from the
    answer says that this item was not done. One that it caught may leave the outcome in doubt.
    """
    if not isinstance(context, Frame) or not (bans := context.noted().bans):
        return True
    # The call's own `set_repeatable(False)` counts as endless, and an inner execution's as one.
    if math.inf in bans.values() or not isinstance(result, BaseException):
        return False
    return result.__traceback__ is None and result.__cause__ is None
