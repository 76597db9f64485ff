"""A migration's status, from the component's record and what carpool has stored beside it."""

from collections.abc import Mapping
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any

from carpool.migrations._model.status import State, Status


def corrected(stored: Status, remote: Mapping[str, Any]) -> Status:
    """Progress is the component's. Only carpool knows of its own runs, and why they ended."""
    state = _state(stored, remote)
    if state == "not_started":
        return Status(name=stored.name, changed=None)
    # Once another runner has got further and failed, our own error is the older one.
    overtaken = "error" in remote and remote["processed"] != stored.processed
    error = stored.error if stored.state == "failed" and not overtaken else remote.get("error")
    return replace(
        stored,
        state=state,
        processed=int(remote["processed"]),
        changed=None,
        cursor=remote.get("cursor"),
        error=error if state == "failed" else None,
        started_at=_moment(remote["latestStart"]),
        finished_at=_moment(remote.get("latestEnd")) if state == "done" else None,
    )


def _state(stored: Status, remote: Mapping[str, Any]) -> State:
    if remote["isDone"]:
        return "done"
    if remote["state"] in ("running", "waiting"):
        return "running"
    if stored.state in ("running", "paused", "failed"):
        return stored.state
    if remote["state"] == "failed":
        return "failed"
    if remote.get("canceled") or stored.state == "cancelled":
        return "cancelled"
    return "interrupted" if remote["latestStart"] else "not_started"


def _moment(milliseconds: float | None) -> datetime | None:
    return datetime.fromtimestamp(milliseconds / 1000, UTC) if milliseconds else None
