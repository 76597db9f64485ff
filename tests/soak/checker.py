"""Judges a round by the tables alone, read through the driver. It imports nothing of carpool."""

import collections

from tests.soak.stores import LIVE_STEP


def findings(scenario, db, writer, status, skipped_keys, *, mended, step_log):
    """Everything that is not as it should be, as text."""
    keys = range(1, scenario.rows + 1)
    scanned = {key for key in keys if not scenario.ranges or key % 4 >= 1}
    selected = {key for key in scanned if not scenario.where or key % 5 != 0}
    skipped = {key for key in selected if key % 37 == 0 and scenario.flaw and not mended}
    changed = selected - skipped if scenario.flaw == "raises" else selected
    if scenario.kind == "step":
        changed = set()
        yield from _gaps(step_log, scenario.rows)

    items = {row[db.key]: row for row in db.rows("items")}
    kept = set(keys) - changed if scenario.kind == "delete" else set(keys)
    yield from _differ("the keys of items", set(items), kept)
    yield from _rows("items", items, changed, writer)
    if scenario.kind in ("rows", "external"):
        years = {(key, row["year"]) for key, row in items.items()}
        wanted = {(key, 1950 + row["album"] if key in changed else 0) for key, row in items.items()}
        yield from _differ("the looked-up years", years, wanted)
    if scenario.kind == "rows":
        yield from _rows("twins", {row[db.key]: row for row in db.rows("twins")}, changed, writer)
        audited = collections.Counter(row["item"] for row in db.rows("audit") if row["item"])
        yield from _differ("the inserts", set(audited.items()), {(key, 1) for key in changed})

    yield from _differ("the skipped rows", set(skipped_keys), skipped)
    counts = status.state, status.processed, status.changed, status.skipped
    wanted = "partial" if skipped else "done", len(scanned), len(changed), len(skipped)
    if counts != wanted:
        yield f"the status has (state, processed, changed, skipped) = {counts}, not {wanted}"


def _rows(table, rows, changed, writer):
    for key, row in rows.items():
        kept, times = divmod(row["n"], LIVE_STEP)
        if times != (key in changed):
            yield f"{table} {key} was changed {times} times, not {int(key in changed)}"
        # A write whose answer was lost may or may not have landed.
        least, most = writer.acknowledged[table, key], writer.sent[table, key]
        if kept != row["live"] or not least <= kept <= most:
            yield f"{table} {key} kept {kept} of {row['live']} live writes ({least} acknowledged)"


def _gaps(step_log, rows):
    """A step may be repeated, but may leave nothing out."""
    spans = [map(int, line.split()) for line in step_log.read_text().splitlines()]
    seen = {item for span in spans for item in range(*span)}
    yield from _differ("the step's items", seen, set(range(rows)))


def _differ(what, found, wanted):
    if found != wanted:
        yield f"{what} lack {sorted(wanted - found)[:5]} and have {sorted(found - wanted)[:5]}"
