"""Judges a round by the tables alone, read through the driver. It imports nothing of carpool."""

import collections

from tests.soak.scenario import BAD_EVERY, WITH_A_FUNCTION
from tests.soak.stores import LIVE_STEP


def findings(scenario, db, writer, status, skipped_keys, *, mended, step_log):
    """Everything that is not as it should be, as text."""
    keys = range(1, scenario.rows + 1)
    scanned = {key for key in keys if not scenario.ranges or key % 4 >= 1}
    selected = {key for key in scanned if not scenario.where or key % 5 != 0}
    skipped = {key for key in selected if key % BAD_EVERY == 0 and scenario.flaw and not mended}
    changed = selected - skipped if scenario.flaw == "raises" else selected
    if scenario.kind == "step":
        changed = set()
        yield from _gaps(step_log, scenario.rows)

    items = _by_key(db, "items")
    kept = set(keys) - changed if scenario.kind == "delete" else set(keys)
    yield from _differ("the keys of items", set(items), kept)
    yield from _rows(scenario, "items", items, changed, writer)
    if scenario.kind in WITH_A_FUNCTION:
        years = {(key, row["year"]) for key, row in items.items()}
        wanted = {(key, 1950 + row["album"] if key in changed else 0) for key, row in items.items()}
        yield from _differ("the looked-up years", years, wanted)
    if scenario.kind == "rows":
        yield from _rows(scenario, "twins", _by_key(db, "twins"), changed, writer)
        audited = collections.Counter(row["item"] for row in db.rows("audit") if row["item"])
        yield from _differ("the inserts", set(audited.items()), {(key, 1) for key in changed})

    yield from _differ("the skipped rows", set(skipped_keys), skipped)
    counts = status.state, status.processed, status.changed, status.skipped
    wanted = "partial" if skipped else "done", len(scanned), len(changed), len(skipped)
    if scenario.recurring:  # The last round came after the one that did the work.
        wanted = "done", len(scanned - changed), 0, 0
    if counts != wanted:
        yield f"the status has (state, processed, changed, skipped) = {counts}, not {wanted}"
    kept = len(changed) * (3 if scenario.kind == "rows" else 1) * scenario.reversible
    if status.undoable != kept:
        yield f"{status.undoable} changes are kept, not {kept}"


def findings_after_undo(scenario, db, writer, status, left):
    """All is as it began, but for the live writes and the rows that those kept from their undo."""
    for table in "items", "twins":
        rows, stay = _by_key(db, table), {key for name, key in left if name == table}
        yield from _differ(f"the keys of {table}", set(rows), set(range(1, scenario.rows + 1)))
        yield from _rows(scenario, table, rows, stay, writer)
        contested = {key for key, row in rows.items() if row["n"] >= LIVE_STEP}
        yield from _differ(
            f"the rows of {table} that are left for no reason", stay - contested, set()
        )
        dated = {key for key, row in rows.items() if row.get("year")}
        yield from _differ(f"the rows of {table} that are half restored", dated - stay, set())
    yield from _differ("the inserts", {row["item"] for row in db.rows("audit")}, {0})
    if status.state != "not_started" or db.rows("carpool_undo"):
        yield f"the undo ended as {status.state}, or left records behind"


def _by_key(db, table):
    return {row[db.key]: row for row in db.rows(table)}


def _rows(scenario, table, rows, changed, writer):
    for key, row in rows.items():
        kept, times = divmod(row["n"], LIVE_STEP)
        if times != (key in changed):
            yield f"{table} {key} was changed {times} times, not {int(key in changed)}"
        # A write whose answer was lost may or may not have landed.
        least, most = writer.acknowledged[table, key], writer.sent[table, key]
        if kept != row["live"] * scenario.is_contested(key) or not least <= row["live"] <= most:
            yield f"{table} {key} kept {kept} of {row['live']} live writes ({least} acknowledged)"


def _gaps(step_log, rows):
    """A step may be repeated, but may leave nothing out."""
    spans = [map(int, line.split()) for line in step_log.read_text().splitlines()]
    seen = {item for span in spans for item in range(*span)}
    yield from _differ("the step's items", seen, set(range(rows)))


def _differ(what, found, wanted):
    if found != wanted:
        yield f"{what} lack {sorted(wanted - found)[:5]} and have {sorted(found - wanted)[:5]}"
