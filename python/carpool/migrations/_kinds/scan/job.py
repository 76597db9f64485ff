"""What the three parts of a batch are given, and what they hand to each other."""

from collections.abc import Awaitable, Callable, Sequence, Set
from dataclasses import dataclass, field
from typing import Any, Final, TypeAlias

from carpool.migrations._kinds.protocol import Request
from carpool.migrations._kinds.scan.faults import Findings
from carpool.migrations._kinds.scan.guard import Guard
from carpool.migrations._kinds.scan.verification import Verification
from carpool.migrations.stores._protocol import Page, Scan, Store, Write

# The write by which the database applies the selection's `set` to a row.
APPLY_SET: Final[Any] = object()


@dataclass(frozen=True, kw_only=True)
class Job:
    """All that one attempt at a batch works with."""

    store: Store
    scan: Scan
    request: Request
    findings: Findings
    guard: Guard
    listed: Sequence[str] | None  # the ids of the rows to read in place of the request's interval
    passed_over: Set[str]  # the ids of rows to neither handle nor check
    verification: Verification | None  # if the rows are to be checked once they are handled
    lock_allowance: float  # the seconds for which even a batch of one row would hold its locks
    by_function: bool = False  # the writes follow from what the rows held when they were read
    external: bool = False
    assignments: Any = None  # the `set` that `APPLY_SET` stands for


@dataclass
class Changes:
    """What is to become of a page's rows, by their places in it. The others stay as they are."""

    page: Page
    writes: dict[int, Write] = field(default_factory=dict)
    failures: dict[int, BaseException] = field(default_factory=dict)
    wrote_elsewhere: set[int] = field(default_factory=set)  # through `ctx`, and not deleted
    unanswered: set[int] = field(default_factory=set)
    error: BaseException | None = None  # which ends the attempt
    nbytes: int = 0  # of the writes

    @property
    def count(self) -> int:
        """How many of the first rows are decided."""
        return min(self.unanswered, default=len(self.page.refs))


Transform: TypeAlias = Callable[[Page], Awaitable[Changes]]


def first_rows(scan: Scan, page: Page, count: int) -> Page:
    """A page as far as its `count`th row, or the whole of it if it has no more."""
    return page if count == len(page.refs) else ending_at(scan, page, count - 1)


def ending_at(scan: Scan, page: Page, place: int) -> Page:
    """A page, without whatever was scanned after this row."""
    refs, scanned = page.refs[: place + 1], page.offsets[place]
    return page._replace(
        rows=page.rows[: place + 1],
        refs=refs,
        offsets=page.offsets[: place + 1],
        repeated=[offset for offset in page.repeated if offset <= scanned],
        scanned=scanned,
        end=None if page.end is None else scan.position(refs[-1]),
        exhausted=page.exhausted and scanned == page.scanned,
        nbytes=scan.nbytes(refs),
        failing=None,
    )
