"""How far a replica set's secondaries are behind its primary."""

from typing import Any

from pymongo.errors import OperationFailure

from carpool.migrations._model.errors import SetupError
from carpool.migrations.stores._mongodb import errors
from carpool.migrations.stores._mongodb.client import Client
from carpool.migrations.stores._protocol import ErrorClass

# A member that is down, or is still making its first copy, would not gain from a wait.
_CATCHING_UP = "SECONDARY", "RECOVERING", "ROLLBACK"


async def replica_lag(client: Client) -> float:
    try:
        members = (await client.admin.command("replSetGetStatus"))["members"]
        config = (await client.admin.command("replSetGetConfig"))["config"]
    except OperationFailure as error:
        if errors.classify(error) is not ErrorClass.FATAL:
            raise
        advice = "Grant the user the role clusterMonitor on the database admin."
        raise SetupError(
            f"max_lag cannot see the replica set: {errors.complaint(error)}. "
            + (advice if error.code == errors.UNAUTHORIZED else "Use throttle instead.")
        ) from error
    delays = {each["_id"]: each.get("secondaryDelaySecs", 0) for each in config["members"]}
    newest = next(_applied(each) for each in members if each.get("self"))
    lags = [
        (newest - _applied(each)).total_seconds() - delays.get(each["_id"], 0)
        for each in members
        if each["stateStr"] in _CATCHING_UP
    ]
    return float(max([0, *lags]))


def _applied(member: dict[str, Any]) -> Any:
    """The time of its last write. The first releases of 5.0 give only whole seconds."""
    return member.get("lastAppliedWallTime", member["optimeDate"])
