"""Reading and writing one collection, for as long as it is the one that was described.

MongoDB finds no documents in a collection that is gone, and creates it on the first insert. So a
rename in the middle of a run would pass for the end of the scan.
"""

import math
from collections.abc import Awaitable, Iterable, Sequence
from typing import Any, TypeVar

from pymongo.errors import OperationFailure

from carpool.migrations._model.errors import SchemaChanged
from carpool.migrations._model.values import Row
from carpool.migrations.stores._mongodb import errors
from carpool.migrations.stores._mongodb.connection import Command, MongoConnection, Pipeline
from carpool.migrations.stores._protocol import ErrorClass, ReadBudget

_T = TypeVar("_T")

SIMPLE_COLLATION = {"locale": "simple"}


class Collection:
    def __init__(self, connection: MongoConnection, listed: Row) -> None:
        self.connection, self.codec = connection, connection.codec
        self.name: str = listed["name"]
        options = listed["options"]
        self.kind: str = "capped collection" if options.get("capped") else listed["type"]
        self.collation: Row = options.get("collation", SIMPLE_COLLATION)
        self.has_validator = bool(options.get("validator"))
        self._identity = _identity(listed)
        # The indexes that a scan relies on. None if this is not the collection being scanned.
        self._walked: dict[str, Row] | None = None
        self._checked_in: object = None

    def mark_scanned(self, indexes: Iterable[Row]) -> None:
        self._walked = {index["name"]: index for index in indexes}

    async def indexes(self) -> dict[str, Row]:
        listed = await self.connection.ask({"listIndexes": self.name})
        return {index["name"]: index for index in listed["cursor"]["firstBatch"]}

    async def read(
        self, pipeline: Pipeline, max_bytes: float = math.inf, **options: Any
    ) -> list[bytes]:
        """A pipeline's documents, up to and including the one that crosses `max_bytes`."""
        return await self.checked(self.connection.read(self.name, pipeline, max_bytes, **options))

    async def read_within(self, pipeline: Pipeline, budget: ReadBudget) -> list[bytes]:
        if budget.rows < math.inf:
            pipeline = [*pipeline, {"$limit": max(int(budget.rows), 0) + 1}]
        return await self.read(pipeline, budget.nbytes)

    async def write(self, command: Command, only: Sequence[Any] = ()) -> int:
        return await self.checked(self.connection.write(command, only=only))

    async def checked(self, statement: Awaitable[_T]) -> _T:
        """The check comes second: from its first statement on, a transaction holds off changes."""
        try:
            result = await statement
        except OperationFailure as error:
            if errors.classify(error) is ErrorClass.FATAL:
                await self._check()
            raise
        transaction = self.connection.transaction
        if transaction is None or transaction is not self._checked_in:
            await self._check()
            self._checked_in = transaction
        return result

    async def _check(self) -> None:
        listed = await self.connection.describe(self.name)
        if listed is not None and _identity(listed) == self._identity:
            if not self._walked:
                return
            indexes = await self.indexes()
            if all(indexes.get(name) == index for name, index in self._walked.items()):
                return
        elif listed is not None and self._walked is not None:
            raise errors.Halt(
                f"the collection {self.name!r} was replaced by another of that name. "
                "Unless that is a copy with the changes so far, start over with reset."
            )
        raise SchemaChanged(f"the collection {self.name!r} has changed")


def _identity(listed: Row) -> object:
    """A view has no UUID."""
    return listed["info"].get("uuid"), listed["options"].get("collation")
