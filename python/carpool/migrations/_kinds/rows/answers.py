"""A function's answers for rows that are yet to be stored, so that it is not asked twice."""

from typing import NamedTuple

from carpool.migrations._kinds.scan.job import Changes
from carpool.migrations._model.values import size_of_all
from carpool.migrations.stores._protocol import Page, Ref, Scan, Write


class _Answer(NamedTuple):
    ref: Ref  # the row as the function saw it
    write: Write | None
    error: BaseException | None


class Answers:
    """An answer holds for as long as its row is unchanged. While all goes well, none is kept."""

    def __init__(self) -> None:
        self._by_id: dict[str, _Answer] = {}

    def __bool__(self) -> bool:
        return bool(self._by_id)

    def clear(self) -> None:
        self._by_id.clear()

    def known(self, scan: Scan, page: Page) -> Changes:
        """A page's changes, as far as they are known."""
        changes = Changes(page, unanswered=set(range(len(page.refs))))
        for place, ref in enumerate(page.refs if self else ()):
            if (answer := self._by_id.get(scan.row_id(ref))) is None:
                continue
            patch = answer.write if isinstance(answer.write, dict) else {}
            if not scan.differs(answer.ref, ref, patch):
                changes.unanswered.remove(place)
                changes.nbytes += size_of_all(patch.values())
                if answer.error is not None:
                    changes.failures[place] = answer.error
                elif answer.write is not None:
                    changes.writes[place] = answer.write
        return changes

    def keep(self, scan: Scan, changes: Changes, stored: int) -> None:
        """Keep the answers for a page, but for its first rows, which are `stored`."""
        refs = changes.page.refs
        for ref in refs[:stored] if self else ():
            self._by_id.pop(scan.row_id(ref), None)
        for place in range(stored, len(refs)):
            if place not in changes.unanswered:
                answer = _Answer(
                    refs[place], changes.writes.get(place), changes.failures.get(place)
                )
                self._by_id[scan.row_id(refs[place])] = answer
