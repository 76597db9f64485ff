"""Commands and transactions on one MongoDB database."""

import asyncio
import contextlib
import math
import random
import time
from collections.abc import Coroutine, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import pymongo
from bson.codec_options import CodecOptions
from bson.raw_bson import RawBSONDocument
from pymongo.asynchronous.client_session import AsyncClientSession
from pymongo.asynchronous.database import AsyncDatabase
from pymongo.errors import (
    DuplicateKeyError,
    OperationFailure,
    PyMongoError,
    WriteConcernError,
    WriteError,
)
from pymongo.read_concern import ReadConcern

from carpool.migrations._model.values import Row
from carpool.migrations.stores._mongodb import client as clients
from carpool.migrations.stores._mongodb import errors
from carpool.migrations.stores._mongodb.values import Codec
from carpool.migrations.stores._protocol import ErrorClass, Mode
from carpool.migrations.stores._urls import UrlSource

_T = TypeVar("_T")
Command: TypeAlias = Mapping[str, Any]
Pipeline: TypeAlias = list[Any]
# A collection's name, and a document of just an `_id`.
_Document: TypeAlias = tuple[str, bytes]

# For carpool's own commands, which are all quick.
OWN_TIME_LIMIT = 10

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
    written_alone: set[_Document] | None = None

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
            error_class = errors.classify(error)
            self.conflicted = error_class is ErrorClass.CONFLICT
            self.unanswered = error_class is ErrorClass.RECONNECT or not isinstance(
                error, Exception
            )
            raise


class MongoConnection:
    """Outside a transaction, and in a READ one, each command stands alone."""

    single_writer = False

    def __init__(self, source: UrlSource) -> None:
        self.source = source
        # A client's name and its patience depend on its time limit, so there is one for each.
        self._open: dict[float | None, AsyncDatabase[Any]] = {}
        self._has_written = False
        self.transaction: _Transaction | None = None
        self._time_limit: float | None = None
        self._contended: set[_Document] = set()
        self._sorting: asyncio.Task[None] | None = None

    async def database(self, time_limit: float | None = None) -> AsyncDatabase[Any]:
        """The database, whose queries give `RawBSONDocument`s. Connects if need be."""
        if time_limit not in self._open:
            url = await asyncio.to_thread(self.source.fresh)
            client = await clients.open_client(url, time_limit)
            self.codec = Codec(client.codec_options)
            self._open[time_limit] = client.get_default_database(
                codec_options=self.codec.raw,
                write_concern=_MAJORITY,
                read_concern=ReadConcern("local"),
            )
        return self._open[time_limit]

    async def connect(self) -> None:
        try:
            # A query, because `hello` is answered without a password.
            await self.read("carpool_migrations", [{"$limit": 1}], is_state=True)
        except PyMongoError as error:
            # A server that has answered, if only to say that it is busy, is worth waiting for.
            has_answered = isinstance(error, OperationFailure)
            if not (has_answered and self.classify(error) is ErrorClass.RECONNECT):
                raise self.source.last.cannot_connect(errors.complaint(error)) from None

    def classify(self, error: BaseException) -> ErrorClass:
        return errors.classify(error)

    async def hand_over(self, work: Coroutine[Any, Any, _T]) -> _T:
        return await work

    async def close(self) -> None:
        if self._sorting is not None:
            self._sorting.cancel()
            await asyncio.gather(self._sorting, return_exceptions=True)
            self._sorting = None
        await self.rollback()
        databases, self._open, self._has_written = self._open.values(), {}, False
        await asyncio.gather(*(clients.close_client(each.client) for each in databases))

    async def begin(self, mode: Mode, time_limit: float | None) -> None:
        await self._finish_sorting()
        if mode is not Mode.READ:
            database = await self.database(time_limit)
            if not self._has_written:
                self._has_written = True
                await clients.end_abandoned(database.client)
            session = database.client.start_session(causal_consistency=False)
            self.transaction = _Transaction(session, database, mode is Mode.LOCKING)
            await self.transaction.start()
        self._time_limit = time_limit

    async def commit(self) -> None:
        if (transaction := self.transaction) is not None:
            with transaction.statement():
                await transaction.session.commit_transaction()
            if transaction.written_alone is not None:
                self._contended &= transaction.written_alone
        await self.rollback()

    async def rollback(self) -> None:
        transaction, self.transaction, self._time_limit = self.transaction, None, None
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

    async def ask(self, command: Command, options: CodecOptions[Any] | None = None) -> Row:
        """Run a quick command outside any transaction."""
        database = await self.database(OWN_TIME_LIMIT)
        return await database.command(dict(command), codec_options=options or self.codec.options)

    async def describe(self, collection: str) -> Row | None:
        """What `listCollections` says of it, if it exists."""
        listed = await self.ask({"listCollections": 1, "filter": {"name": collection}})
        return next(iter(listed["cursor"]["firstBatch"]), None)

    async def names(self) -> list[str]:
        database = (await self.database(OWN_TIME_LIMIT)).with_options(self.codec.options)
        names = await database.list_collection_names(authorizedCollections=True)
        return [name for name in names if not name.startswith("system.")]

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
        transaction = self.transaction
        if not is_state:
            await self._lock_contended()
        elif transaction is not None and not transaction.begun:
            transaction = None
        time_limit = OWN_TIME_LIMIT if is_state else self._time_limit
        database = await self.database(time_limit) if transaction is None else transaction.database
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
        transaction = self.transaction
        if transaction is None:
            return _count(await self.ask({**command, "writeConcern": _MAJORITY.document}))
        if not is_state:
            await self._lock_contended()
        documents = {(next(iter(command.values())), self.codec.id_of(key)) for key in only}
        if transaction.written_alone is not None:
            transaction.written_alone |= documents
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

        Otherwise one that is written without a break would win every time.
        """
        transaction = self.transaction
        if transaction is None or transaction.written_alone is not None:
            return
        transaction.written_alone = set()
        if not (transaction.locking and self._contended) or transaction.begun:
            return
        locks = [locking(name, RawBSONDocument(key)) for name, key in sorted(self._contended)]
        try:
            await self._open_with(transaction, locks)
        except OperationFailure:
            # They are still held, or a validator forbids the field. The batch may do without.
            if transaction.unanswered:
                raise
            await transaction.restart()

    async def sort_outside(self, sort: Coroutine[Any, Any, None]) -> None:
        """Await, outside the transaction, a sort that a smaller batch would not shorten.

        If it is slow, this transaction gives way, and the next begins when the sort is over.
        """
        await self._finish_sorting()
        self._sorting = asyncio.create_task(sort)
        if self.transaction is not None or self._time_limit is not None:
            await asyncio.wait([self._sorting], timeout=self._patience())
            if not self._sorting.done():
                raise errors.TryAgain("the server is still sorting a long run of equal index keys")
        await self._finish_sorting()

    async def _finish_sorting(self) -> None:
        if self._sorting is not None:
            sorting, self._sorting = self._sorting, None
            await sorting


def locking(collection: str, match: Mapping[str, Any]) -> Row:
    """Only a write that changes a document locks it, so this adds a field and takes it away."""
    changes = ({operator: {_LOCK_FIELD: True}} for operator in ("$set", "$unset"))
    return {"update": collection, "updates": [{"q": match, "u": u, "multi": True} for u in changes]}


def _count(reply: Row) -> int:
    """How many documents a write command found. Its errors come inside a successful reply."""
    for error in reply.get("writeErrors", ()):
        kind = DuplicateKeyError if error["code"] == errors.DUPLICATE_KEY else WriteError
        raise kind(error["errmsg"], error["code"], error.get("errInfo"))
    if error := reply.get("writeConcernError"):
        raise WriteConcernError(error["errmsg"], error["code"])
    return int(reply["n"])
