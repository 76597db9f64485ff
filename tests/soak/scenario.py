"""What one round migrates, as plain data, and the tables that it starts from."""

from dataclasses import dataclass

KINDS = ["rows", "external", "update", "plain", "delete", "bulk", "rows", "step"]
WITH_A_FUNCTION = "rows", "plain", "external", "bulk"
ALBUMS = 7
BAD_EVERY = 19


@dataclass(frozen=True, kw_only=True)
class Scenario:
    kind: str
    rows: int
    ranges: bool = False
    where: bool = False
    parallelize: bool | int = False
    shards: str | None = None  # "threads" or "processes"
    # Until it is mended, the function "raises" for a bad row, or "misses" what `verify` wants.
    flaw: str | None = None
    max_rows: int | None = None  # for each run, unless it has shards
    pauses: bool = True  # between batches. Otherwise the next one may be prepared ahead
    reversible: bool = False  # and then it is undone, under the same faults
    instances: bool = False  # of a SQLAlchemy model, in place of dicts
    recurring: bool = False

    @classmethod
    def pick(cls, random, kind, rows, *, can_shard, has_models):
        if kind == "step":
            return cls(kind=kind, rows=rows)
        has_function = kind in WITH_A_FUNCTION
        reversible = random.random() < 0.5
        return cls(
            kind=kind,
            rows=rows,
            ranges=random.random() < 0.5,
            where=kind == "delete" or random.random() < 0.5,
            parallelize=has_function and kind != "plain" and random.choice([False, True, 4]),
            shards=random.choice([None, None, None, "threads", "processes"]) if can_shard else None,
            flaw=random.choice([None, None, "raises", "misses"]) if has_function else None,
            max_rows=random.choice([None, None, 21]),
            reversible=reversible,
            instances=kind == "plain" and has_models and random.random() < 0.5,
            recurring=kind == "delete" and not reversible and random.random() < 0.5,
            pauses=kind in ("rows", "update") or random.random() < 0.3,
        )

    def is_contested(self, key):
        """Whether live writes to this row go to the migration's column, and so stop its undo."""
        return not self.reversible or key % 3 == 0

    def create_tables(self, db):
        db.items(
            self.rows,
            live=lambda key: 0,
            mark=lambda key: 0,
            grp=lambda key: key % 4,
            picked=lambda key: int(key % 5 != 0),
            bad=lambda key: int(key % BAD_EVERY == 0),
            album=lambda key: key % ALBUMS + 1,
            year=lambda key: 0,
        )
        db.index("items", "by_grp", "grp", db.key)
        db.items(self.rows, "twins", live=lambda key: 0)
        db.items(ALBUMS, "albums", year=lambda key: 1950 + key)
        db.create("audit", [{db.key: "first", "item": 0}])
