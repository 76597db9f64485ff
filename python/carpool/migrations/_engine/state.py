"""Reading a migration's stored state. Nothing here writes."""

from carpool.migrations._model.checkpoint import Checkpoint
from carpool.migrations._model.errors import SetupError
from carpool.migrations._model.state import FORMAT_VERSION, Record
from carpool.migrations._model.stored import Stored
from carpool.migrations.stores._protocol import StateStore


async def load_stored(store: StateStore, name: str) -> Stored:
    record = await load_record(store, name)
    while record is not None:
        checkpoints = await load_checkpoints(store, name)
        skipped, runs = 0, []
        if record["format_version"] > 1:
            skipped = await store.count("skipped", name=name)
            runs = await store.load("runs", name=name)
        # The reads are separate, and a reset among them could make a partial migration look done.
        first, record = record, await load_record(store, name)
        if record is not None and all(record[f] == first[f] for f in ("token", "started_at")):
            now = await store.now()
            leased = bool(record["token"]) and record["lease_expires"] > now
            return Stored(name, record, checkpoints, skipped, next(iter(runs), None), now, leased)
    return Stored(name)


async def load_names(store: StateStore) -> list[str]:
    """The migrations that the database knows, oldest first. Refuses a newer format."""
    records = await _load_records(store)
    return [each["name"] for each in sorted(records, key=lambda each: each["started_at"])]


async def load_record(store: StateStore, name: str) -> Record | None:
    return next(iter(await _load_records(store, name=name)), None)


async def load_checkpoints(store: StateStore, name: str, **equal: object) -> tuple[Checkpoint, ...]:
    checkpoints = map(Checkpoint.of, await store.load("checkpoints", name=name, **equal))
    return tuple(sorted(checkpoints, key=lambda each: (each.turn, each.part)))


async def _load_records(store: StateStore, **equal: object) -> list[Record]:
    records = await store.load("migrations", **equal)
    for record in records:
        if record["format_version"] > FORMAT_VERSION:
            raise SetupError(
                f"the migration state in this database has format version "
                f"{record['format_version']}, which is newer than the {FORMAT_VERSION} that this "
                "release reads. Upgrade carpool."
            )
    return records
