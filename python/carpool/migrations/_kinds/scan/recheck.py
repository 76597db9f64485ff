"""Whether rows that were read before the batch's transaction are still as they were."""

from collections.abc import Sequence

from carpool.migrations._kinds.protocol import Conflict, Replay
from carpool.migrations._kinds.scan.job import Changes, Job
from carpool.migrations._model.values import same
from carpool.migrations.stores._protocol import Page, Scan

# With fewer rows, reading them again costs less than an attempt that their versions would waste.
_FEWEST_BY_VERSION = 256
# How often the changed rows of an external batch are called again, before that is a conflict.
_RECALLS = 2


def can_go_by_version(job: Job, changes: Changes) -> bool:
    """Whether the write can make the check by itself, with no row read again."""
    rows = len(changes.page.refs)
    covers_all = not job.external or len(changes.writes) == rows
    is_first_try = not (job.findings.changes_seen or job.findings.one_by_one)
    return job.scan.has_versions and covers_all and is_first_try and rows >= _FEWEST_BY_VERSION


def after_change(job: Job) -> Exception:
    """What to raise, now that a row has turned out to have changed."""
    job.findings.changes_seen += 1
    if not job.external:
        return Conflict("it changed after it was read")
    if job.findings.changes_seen <= _RECALLS:
        return Replay()
    return Conflict("it changed during every call")


async def recheck(job: Job, changes: Changes) -> set[int]:
    """The places of the rows that are gone or no longer selected. Raises if one has changed.

    The rest are then as safe to write as if this transaction had read them. An outside call can
    take long, so after one even the rows that are to stay as they are count.
    """
    scan, page, count = job.scan, changes.page, changes.count
    places = range(count) if job.external else sorted(at for at in changes.writes if at < count)
    if not places or (page.stamp is not None and page.stamp == await scan.stamp()):
        return set()
    if not (suspects := await _not_plainly_unchanged(scan, page, places)):
        return set()
    found = await scan.fetch([scan.row_id(page.refs[place]) for place in suspects])
    for at, new in zip(found.places, found.refs, strict=True):
        old, write = page.refs[suspects[at]], changes.writes.get(suspects[at])
        patched = write.keys() if isinstance(write, dict) else ()
        if scan.differs(old, new, patched) or not same(scan.original(old), scan.original(new)):
            raise after_change(job)
    return set(suspects).difference(suspects[at] for at in found.places)


async def _not_plainly_unchanged(scan: Scan, page: Page, places: Sequence[int]) -> Sequence[int]:
    """To read an interval again is far quicker than to ask for each of its rows."""
    if page.end is None or 8 * len(places) < page.scanned:
        return places
    again = (await scan.read(page.after, page.end, page.scanned, 2 * page.nbytes + 4096)).refs
    if len(again) != len(page.refs):
        return places
    if same(again, page.refs):
        return ()
    return [place for place in places if not same(again[place], page.refs[place])]
