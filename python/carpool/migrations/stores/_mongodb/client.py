"""Opening and closing MongoDB clients, and ending the transactions that others abandoned.

The server keeps a transaction and its locks for a minute after its client has died or frozen,
and no client can ask for less. So each of our clients has a name of its own, which also says how
long its transactions may last, and any other can tell when to end them.
"""

import asyncio
import contextlib
import math
import secrets
from typing import Any, TypeAlias

import pymongo
from bson import DEFAULT_CODEC_OPTIONS
from pymongo import AsyncMongoClient
from pymongo.errors import (
    ConfigurationError,
    OperationFailure,
    PyMongoError,
    ServerSelectionTimeoutError,
)

from carpool.migrations._model.errors import SetupError
from carpool.migrations.stores._mongodb.errors import LoginRefused, complaint, is_refusal
from carpool.migrations.stores._mongodb.url import connection_string
from carpool.migrations.stores._urls import Url

Client: TypeAlias = AsyncMongoClient[Any]

# For tidying up, which must not wait for a server that is down.
PARTING_SECONDS = 1
# How far past its time limit a live runner may be, before it sees that for itself.
_GRACE_SECONDS = 1
# MongoDB 5.0, the first to seek in an index by an expression.
_OLDEST_WIRE_VERSION = 13


async def open_client(url: Url, time_limit: float | None) -> Client:
    """A client that has logged in to a server that can be migrated."""
    name = f"carpool {secrets.token_hex(8)} {time_limit or math.inf}"
    text = connection_string(url, time_limit)
    try:
        # The runner does the retrying, for which it reads the checkpoint first.
        client: Client = AsyncMongoClient(text, appname=name, retryReads=False, retryWrites=False)
    except (PyMongoError, ValueError, OSError) as error:
        raise url.cannot_connect(complaint(error), SetupError) from None
    try:
        _check_server(url, await _greet(client))
    except BaseException as error:
        await close_client(client)
        if isinstance(error, OperationFailure) and is_refusal(error):
            raise url.cannot_connect(complaint(error), LoginRefused) from None
        raise
    return client


def _check_server(url: Url, hello: dict[str, Any]) -> None:
    if hello["maxWireVersion"] < _OLDEST_WIRE_VERSION:
        raise SetupError(f"the server at {url} is too old: carpool needs MongoDB 5.0 or later")
    if "setName" not in hello and hello.get("msg") != "isdbgrid":
        raise SetupError(
            f"the server at {url} is not in a replica set, so it has no transactions. One member "
            "is enough: start mongod with --replSet rs0, and run rs.initiate() once in mongosh."
        )


async def _greet(client: Client) -> dict[str, Any]:
    """The primary's `hello`. Unlike the driver, this gives up once every server has failed."""
    hello = asyncio.create_task(client.admin.command("hello"))
    try:
        while not (await asyncio.wait([hello], timeout=0.02))[0]:
            _check_topology(client)
        reply = hello.result()
        _check_topology(client)
        return reply
    except ConfigurationError as error:
        # This is how the driver reports that DNS did not answer for a mongodb+srv URL.
        raise ServerSelectionTimeoutError(complaint(error)) from None
    finally:
        hello.cancel()
        await asyncio.gather(hello, return_exceptions=True)


def _check_topology(client: Client) -> None:
    servers = client.topology_description.server_descriptions().values()
    if not servers:
        reason = "no server there belongs to the replica set that the URL names"
    elif all(each.server_type_name == "RSGhost" for each in servers):
        reason = "its replica set is not ready. If it is a new one, run rs.initiate() in mongosh"
    elif all(each.error for each in servers):
        reason = complaint(next(each.error for each in servers if each.error))
    else:
        return
    raise ServerSelectionTimeoutError(reason)


async def close_client(client: Client) -> None:
    with contextlib.suppress(PyMongoError), pymongo.timeout(PARTING_SECONDS):
        await client.close()


async def end_sessions(client: Client, sessions: list[Any]) -> None:
    """Interrupt what these sessions are running, and roll back what they have not committed."""
    await client.admin.command("killSessions", [{"id": each["id"]} for each in sessions])


async def end_abandoned(client: Client) -> None:
    """End carpool's transactions whose client is gone, or idle for longer than its time limit."""
    pipeline: list[dict[str, Any]] = [
        {"$currentOp": {"idleConnections": True, "localOps": True}},
        {"$match": {"appName": {"$regex": r"^carpool [0-9a-f]{16} (inf|[0-9.]+(e[-+]\d+)?)$"}}},
        {"$project": dict.fromkeys(["type", "active", "appName", "lsid", "transaction"], 1)},
    ]
    # Where this is not allowed, the server's own limit is what ends them.
    with contextlib.suppress(PyMongoError), pymongo.timeout(PARTING_SECONDS):
        admin = client.admin.with_options(DEFAULT_CODEC_OPTIONS)  # to keep session ids binary
        listed = await (await admin.aggregate(pipeline)).to_list()
        connections = [each for each in listed if each["type"] != "idleSession"]
        names = {each["appName"] for each in connections}
        # A server that asks for passwords lists no idle connections, so none can be missed there.
        complete = not all(each["active"] for each in connections)
        abandoned = [
            each["lsid"]
            for each in listed
            if each["type"] == "idleSession"
            and (_is_overdue(each) or (complete and each["appName"] not in names))
        ]
        # An empty list would mean all of this user's sessions.
        if abandoned:
            await end_sessions(client, abandoned)


def _is_overdue(session: dict[str, Any]) -> bool:
    idle: float = session.get("transaction", {}).get("timeInactiveMicros", 0) / 1e6
    return idle > float(session["appName"].split()[-1]) + _GRACE_SECONDS
