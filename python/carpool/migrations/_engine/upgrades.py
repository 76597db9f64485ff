"""From each format of the stored state to the next.

A run applies these in the one transaction that takes the migration's lease. So a runner that is
killed leaves either the old format or the new, and no other migration's state is touched.
"""

from collections.abc import Callable

from carpool.migrations._model import format_1
from carpool.migrations._model.plan import Plan
from carpool.migrations._model.state import Record


def _to_format_2(record: Record, current: Plan) -> Record:
    """The plan becomes data. The tables that are new start empty."""
    return record | {"plan": format_1.read_plan(record["plan"], current).dumps()}


# The first leads from format 1 to 2, and so on. Each is given the plan of the definition at hand.
UPGRADES: tuple[Callable[[Record, Plan], Record], ...] = (_to_format_2,)


def upgraded(record: Record, current: Plan) -> Record:
    """A migration's record in the newest format."""
    for upgrade in UPGRADES[record["format_version"] - 1 :]:
        record = upgrade(record, current) | {"format_version": record["format_version"] + 1}
    return record
