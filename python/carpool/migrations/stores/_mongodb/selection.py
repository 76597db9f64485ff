"""Checking a `Selection` against a MongoDB collection, before anything is written."""

from collections.abc import Mapping
from typing import Any

from bson.errors import BSONError
from pymongo.errors import PyMongoError

from carpool.migrations._model.errors import RefusedError, SetupError, shown
from carpool.migrations.stores._mongodb.errors import classify, complaint
from carpool.migrations.stores._mongodb.index import open_walks
from carpool.migrations.stores._mongodb.range_scan import RangeScan
from carpool.migrations.stores._mongodb.scan import MongoScan, WholeScan
from carpool.migrations.stores._mongodb.table import MongoTable
from carpool.migrations.stores._mongodb.values import is_within
from carpool.migrations.stores._protocol import ErrorClass, Selection


async def open_scans(table: MongoTable, selection: Selection) -> list[MongoScan]:
    collection = table.collection
    if collection.kind != "collection":
        raise SetupError(
            f"{collection.name!r} is a {collection.kind}, which a transaction cannot write to"
        )
    for name, condition in ("where", selection.where), ("verify", selection.verify):
        if isinstance(condition, str):
            raise SetupError(f"{name} must be a filter on MongoDB, not the text {shown(condition)}")
    _check_set(selection.set)
    collection.mark_scanned([])
    scans: list[MongoScan] = [WholeScan(table, selection)]
    try:
        if selection.ranges:
            walks = await open_walks(collection, selection.ranges)
            scans = [RangeScan(table, selection, walks, at) for at in range(len(walks))]
        await scans[0].check()
        if selection.verify is not None:
            await scans[0].misses().check()
        for scan in scans:
            await scan.last()
    except (PyMongoError, BSONError, RefusedError, OverflowError) as error:
        if classify(error) is not ErrorClass.FATAL:
            raise
        raise SetupError(
            f"the database rejects where, verify, columns, set or a range on {collection.name!r}: "
            f"{complaint(error)}"
        ) from error
    return scans


def _check_set(update: Any) -> None:
    if update is None or isinstance(update, list):
        return
    if isinstance(update, str) or not all(str(name).startswith("$") for name in update):
        raise SetupError(
            'set must be a pipeline or an update document on MongoDB, such as {"$set": {"n": 0}}, '
            f"not {shown(update)}"
        )
    for fields in update.values():
        if isinstance(fields, Mapping) and any(is_within(str(name), "_id") for name in fields):
            raise SetupError("set changes '_id', and the primary key must not change")
