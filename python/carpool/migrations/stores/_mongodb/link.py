"""Commands and transactions on one MongoDB database."""

import asyncio
import contextlib
import math
import random
import time
from collections.abc import Coroutine, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import pymongo
from bson.raw_bson import RawBSONDocument
from pymongo.asynchronous.client_session import AsyncClientSession
from pymongo.asynchronous.database import AsyncDatabase
from pymongo.errors import (
    ConfigurationError,
    DuplicateKeyError,
    OperationFailure,
    PyMongoError,
    WriteConcernError,
    WriteError,
)
from pymongo.read_concern import ReadConcern

from carpool.migrations._model.errors import SetupError
from carpool.migrations._model.values import Row
from carpool.migrations.stores._mongodb import client as clients
from carpool.migrations.stores._mongodb import errors as errors
from carpool.migrations.stores._mongodb.values import Codec
from carpool.migrations.stores._protocol import Mode, Verdict
from carpool.migrations.stores._urls import hide_password

Command: TypeAlias = Mapping[str, Any]
Pipeline: TypeAlias = list[Any]
# A collection's name, and a document of just an `_id`.
_Document: TypeAlias = tuple[str, bytes]

_MAJORITY = pymongo.WriteConcern("majority", wtimeout=10_000)
_LONGEST_WAIT = 5
_LONGEST_TIMEOUT_MS = 2**31 - 1
_LARGEST_BATCH = 100_000
_LOCK_FIELD = "_carpool_lock"


@dataclass
class _Transaction:
    session: AsyncClientSession
    database: AsyncDatabase[Any]
    locking: bool
    # The server takes its snapshot at the first statement, so until then nothing can be stale.
    begun: bool = False
    conflicted: bool = False
    # Whether the server may still be running a statement, or the commit.
    unanswered: bool = False
    # The documents that it wrote one at a time. None until it touches the user's data.
    singled_out: set[_Document] | None = None

    async def start(self) -> None:
        await self.session.start_transaction(
            ReadConcern("local"), _MAJORITY, pymongo.ReadPreference.PRIMARY
        )
        self.begun = False

    async def restart(self) -> None:
        await self.session.abort_transaction()
        await self.start()

    @contextlib.contextmanager
    def statement(self) -> Iterator[None]:
        self.begun = True
        try:
            yield
        except BaseException as error:
            verdict = errors.verdict(error)
            self.conflicted = verdict is Verdict.CONFLICT
            self.unanswered = verdict is Verdict.RECONNECT or not isinstance(error, Exception)
            raise


class Link:
    """Outside a transaction, and in a READ one, each command stands alone."""

    def __init__(self, url: str) -> None:
        self._url = url
        # A client's name holds its time limit, so there is one for each limit in use.
        self._open: dict[float | None, AsyncDatabase[Any]] = {}
        self._transaction: _Transaction | None = None
        self._time_limit: float | None = None
        self._contended: set[_Document] = set()
        self._chore: asyncio.Task[None] | None = None

    async def database(self, time_limit: float | None = None) -> AsyncDatabase[Any]:
        """The database, whose queries give `RawBSONDocument`s. Connects if need be."""
        if time_limit not in self._open:
            client = clients.new_client(self._url, time_limit)
            try:
                self._open[time_limit] = await self._enter(client)
            except BaseException:
                await clients.close_client(client)
                raise
            if time_limit is not None:
                await clients.end_abandoned(client)
        return self._open[time_limit]

    async def _enter(self, client: clients.Client) -> AsyncDatabase[Any]:
        try:
            name = client.get_default_database().name
        except ConfigurationError:
            raise SetupError(
                f"{hide_password(self._url)} names no database. Put its name after the hosts, "
                "as in mongodb://host:27017/shop."
            ) from None
        hello = await clients.greet(client)
        if "setName" not in hello and hello.get("msg") != "isdbgrid":
            raise SetupError(
                f"the server at {hide_password(self._url)} is not in a replica set, so it has no "
                "transactions. One member is enough: start mongod with --replSet rs0, and run "
                "rs.initiate() once in mongosh."
            )
        self.codec = Codec(client.codec_options)
        return client.get_database(
            name, self.codec.raw, pymongo.ReadPreference.PRIMARY, _MAJORITY, ReadConcern("local")
        )

    async def close(self) -> None:
        if self._chore is not None:
            self._chore.cancel()
            await asyncio.gather(self._chore, return_exceptions=True)
            self._chore = None
        await self.rollback()
        databases, self._open = self._open.values(), {}
        await asyncio.gather(*(clients.close_client(each.client) for each in databases))

    async def begin(self, mode: Mode, time_limit: float | None) -> None:
        if mode is not Mode.READ:
            await self._finish_chore()
            database = await self.database(time_limit)
            session = database.client.start_session(causal_consistency=False)
            self._transaction = _Transaction(session, database, mode is Mode.LOCKING)
            await self._transaction.start()
        self._time_limit = time_limit

    async def commit(self) -> None:
        if (transaction := self._transaction) is not None:
            with transaction.statement():
                await transaction.session.commit_transaction()
            if transaction.singled_out is not None:
                self._contended &= transaction.singled_out
        await self.rollback()

    async def rollback(self) -> None:
        transaction, self._transaction, self._time_limit = self._transaction, None, None
        if transaction is None:
            return
        session, client = transaction.session, transaction.database.client
        with contextlib.suppress(PyMongoError), pymongo.timeout(clients.PARTING_SECONDS):
            try:
                if transaction.unanswered:
                    await clients.end_sessions(client, [session.session_id])
            finally:
                await session.end_session()
        if transaction.conflicted:
            await clients.end_abandoned(client)

    def _patience(self) -> float:
        """How long to wait for something, leaving time for the work that follows."""
        return min((self._time_limit or math.inf) / 4, _LONGEST_WAIT)

    def _bounded(self) -> dict[str, Any]:
        if self._time_limit is None:
            return {}
        return {"maxTimeMS": min(math.ceil(self._time_limit * 1000), _LONGEST_TIMEOUT_MS)}

    async def ask(self, command: Command) -> Row:
        """Run a command outside any transaction."""
        database = await self.database()
        return await database.command(dict(command), codec_options=self.codec.options)

    async def read(
        self,
        collection: str,
        pipeline: Pipeline,
        max_bytes: float = math.inf,
        *,
        is_state: bool = False,
        **options: Any,
    ) -> list[bytes]:
        """A pipeline's documents, up to and including the one that crosses `max_bytes`."""
        transaction = self._transaction
        if not is_state:
            await self._lock_contended()
        elif transaction is not None and not transaction.begun:
            transaction = None
        database = await self.database() if transaction is None else transaction.database
        session = None if transaction is None else transaction.session
        documents = []
        with contextlib.nullcontext() if transaction is None else transaction.statement():
            async with await database[collection].aggregate(
                pipeline, session, batchSize=_LARGEST_BATCH, **self._bounded(), **options
            ) as cursor:
                async for document in cursor:
                    documents.append(raw := bytes(document.raw))
                    if (max_bytes := max_bytes - len(raw)) < 0:
                        break
        return documents

    async def write(
        self, command: Command, *, only: Sequence[Any] = (), is_state: bool = False
    ) -> int:
        """Insert, update or delete, and count the documents.

        `only` holds the `_id`, if the command writes a single document that is known.
        """
        transaction = self._transaction
        if transaction is None:
            return _count(await self.ask({**command, "writeConcern": _MAJORITY.document}))
        if not is_state:
            await self._lock_contended()
        documents = {(next(iter(command.values())), self.codec.id_of(key)) for key in only}
        if transaction.singled_out is not None:
            transaction.singled_out |= documents
        try:
            if transaction.locking and not transaction.begun:
                return await self._open_with(transaction, [command])
            return await self._send(transaction, command)
        except OperationFailure as error:
            if error.code == errors.WRITE_CONFLICT:
                self._contended |= documents
            raise

    async def _send(self, transaction: _Transaction, command: Command) -> int:
        with transaction.statement():
            reply = await transaction.database.command(
                {**command, **self._bounded()},
                codec_options=self.codec.options,
                session=transaction.session,
            )
            return _count(reply)

    async def _open_with(self, transaction: _Transaction, commands: Sequence[Command]) -> int:
        """Make these writes the first of the transaction, which can start over until they fit."""
        deadline, pause = time.monotonic() + self._patience(), 0.001
        while True:
            try:
                return sum([await self._send(transaction, command) for command in commands])
            except OperationFailure as error:
                held = error.code in (errors.WRITE_CONFLICT, errors.LOCK_TIMEOUT)
                if not held or time.monotonic() > deadline:
                    raise
            await transaction.restart()
            await asyncio.sleep(random.uniform(0, pause))
            pause = min(2 * pause, 0.02)

    async def _lock_contended(self) -> None:
        """Before the snapshot is taken, lock the documents that others keep writing first.

        Otherwise one that is written without a break would win every time. Only a write that
        changes a document locks it, so this adds a field and takes it away again.
        """
        transaction = self._transaction
        if transaction is None or transaction.singled_out is not None:
            return
        transaction.singled_out = set()
        if not (transaction.locking and self._contended) or transaction.begun:
            return
        locks = [
            {
                "update": collection,
                "updates": [
                    {"q": RawBSONDocument(key), "u": {operator: {_LOCK_FIELD: True}}}
                    for operator in ("$set", "$unset")
                ],
            }
            for collection, key in sorted(self._contended)
        ]
        try:
            await self._open_with(transaction, locks)
        except OperationFailure:
            # They are still held, or a validator forbids the field. The batch may do without.
            if transaction.unanswered:
                raise
            await transaction.restart()

    async def unhurried(self, chore: Coroutine[Any, Any, None]) -> None:
        """Await work outside the transaction that a smaller batch would not shorten.

        If it is slow, this transaction gives way, and the next begins when the work is over.
        """
        await self._finish_chore()
        self._chore = asyncio.create_task(chore)
        if self._transaction is not None:
            await asyncio.wait([self._chore], timeout=self._patience())
            if not self._chore.done():
                raise errors.TryAgain("the server is still sorting a long run of equal index keys")
        await self._finish_chore()

    async def _finish_chore(self) -> None:
        if self._chore is not None:
            chore, self._chore = self._chore, None
            await chore


def _count(reply: Row) -> int:
    """How many documents a write command found. Its errors come inside a successful reply."""
    for error in reply.get("writeErrors", ()):
        kind = DuplicateKeyError if error["code"] == errors.DUPLICATE_KEY else WriteError
        raise kind(error["errmsg"], error["code"], error.get("errInfo"))
    if error := reply.get("writeConcernError"):
        raise WriteConcernError(error["errmsg"], error["code"])
    return int(reply["n"])
