"""How far a replica set's secondaries are behind its primary."""

import math
from typing import Any

from pymongo.errors import OperationFailure

from carpool.migrations._model.errors import SetupError
from carpool.migrations.stores._lag import Replica
from carpool.migrations.stores._mongodb import errors
from carpool.migrations.stores._mongodb.client import Client
from carpool.migrations.stores._protocol import ErrorClass


async def members(client: Client) -> list[Replica]:
    try:
        listed = (await client.admin.command("replSetGetStatus"))["members"]
        config = (await client.admin.command("replSetGetConfig"))["config"]
    except OperationFailure as error:
        if errors.classify(error) is not ErrorClass.FATAL:
            raise
        advice = "Grant the user the role clusterMonitor on the database admin."
        raise SetupError(
            f"max_lag cannot see the replica set: {errors.complaint(error)}. "
            + (advice if error.code == errors.UNAUTHORIZED else "Use throttle instead.")
        ) from error
    # The configuration says which are arbiters, even while they are down.
    holders = {each["_id"]: each for each in config["members"] if not each.get("arbiterOnly")}
    newest = next(_applied(each) for each in listed if each.get("self"))

    def behind(member: dict[str, Any]) -> float:
        if not member["health"]:
            return math.inf
        delay = holders[member["_id"]].get("secondaryDelaySecs", 0)
        return float(max((newest - _applied(member)).total_seconds() - delay, 0))

    return [Replica(each["name"], behind(each)) for each in listed if each["_id"] in holders]


def _applied(member: dict[str, Any]) -> Any:
    """The time of its last write. The first releases of 5.0 give only whole seconds."""
    return member.get("lastAppliedWallTime", member["optimeDate"])
