"""The two ways to call a migration's function: for each row, and for a list of them."""

import asyncio
import inspect
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from types import CoroutineType
from typing import Any

from carpool._native import keep_patch
from carpool.migrations._kinds.rows.calls import Calls
from carpool.migrations._kinds.rows.function import Function
from carpool.migrations._kinds.rows.row_context import RowContext, Services
from carpool.migrations._kinds.scan.faults import BulkError, Findings, RowError
from carpool.migrations._model.errors import LimitExceededError, RefusedError, shown
from carpool.migrations._model.values import DELETE, Row, own_copy


async def call_for_rows(
    fn: Callable[..., Any], calls: Calls, services: Services, queue: Iterable[tuple[int, Row]]
) -> None:
    """This is most of what a row costs."""
    changes, workers, clock, access = calls.changes, calls.workers, calls.clock, calls.access
    writes, running, is_direct = changes.writes, calls.running, not services.on_threads
    # A plain function can only use its ctx to fail, so one serves until a row is awaited.
    ctx, store_calls = RowContext(services), access.calls
    for place, row in queue:
        ctx.place, awaited = place, False
        try:
            result = fn(ctx, row)
            if (kind := type(result)) is CoroutineType or (
                kind is not dict and result is not None and inspect.isawaitable(result)
            ):
                awaited = True
                running.add(place)
                result = await (result if is_direct else calls.outcome_of(result))
                if workers.abandoned:
                    return
                running.remove(place)
            if (size := keep_patch(writes, place, result)) is not None:
                changes.nbytes += size
            elif result is not None:
                calls.keep(place, result)
        except (Exception, asyncio.CancelledError) as error:
            # Once it is abandoned, that is the batch cancelling its rows, whatever became of it.
            if workers.abandoned:
                return
            running.discard(place)
            calls.raised(error, place, left_no_trace=ctx.left_no_trace())
        if awaited or ctx.calls:
            if ctx.wrote and writes.get(place) is not DELETE:
                changes.wrote_elsewhere.add(place)
            ctx.end()
            ctx = RowContext(services)
        if (
            clock() > calls.deadline
            or len(writes) >= calls.row_mark
            or changes.nbytes > calls.byte_mark
            or access.calls != store_calls
        ):
            store_calls = access.calls
            if not await calls.pace():
                break
    ctx.end()


async def call_for_lists(
    function: Function,
    findings: Findings,
    calls: Calls,
    services: Services,
    queue: Iterable[tuple[Sequence[int], Sequence[Row]]],
) -> None:
    for places, rows in queue:
        calls.running.update(places)
        await _call_for_list(function, findings, calls, services, places, rows)
        if not await calls.pace():
            break


async def _call_for_list(
    function: Function,
    findings: Findings,
    calls: Calls,
    services: Services,
    places: Sequence[int],
    rows: Sequence[Row],
) -> None:
    """A row stays in `calls.running` unless it gets an outcome of its own."""
    errors: list[BaseException] = []
    ctx = RowContext(services._replace(fail=lambda error, _: errors.append(error)))
    given = passed = rows
    if not function.only_reads:
        may_halve = len(places) > 1 and (findings.skip_any or findings.skip_on is not None)
        given = list(map(own_copy, rows) if may_halve else rows)
        passed = given.copy()
    results: Sequence[Any] = ()
    raised: BaseException | None = None
    try:
        returned = function.call(ctx, passed)
        if inspect.isawaitable(returned):
            returned = await calls.outcome_of(returned)
        results = _one_for_each(returned, given, passed)
    except (Exception, asyncio.CancelledError) as error:
        raised = error
    clean = ctx.left_no_trace() and not errors
    ctx.end()
    if calls.workers.abandoned:
        return
    if (error_ := next(iter(errors), raised)) is None:
        _keep(calls, places, results, wrote=ctx.wrote)
    elif len(places) == 1 or (calls.is_no_fault(error_) if errors else _is_limit(error_)):
        calls.running.remove(places[0])
        if errors:
            calls.ctx_failed(error_, places[0])
        else:
            calls.raised(error_, places[0], left_no_trace=clean)
    elif not findings.may_skip(error_):
        calls.stop(RowError(error_, calls.changes.page.refs[places[0]], len(places)))
    elif clean or calls.access.writer is None:
        for half in slice(len(places) // 2), slice(len(places) // 2, None):
            if calls.changes.error is None:
                await _call_for_list(function, findings, calls, services, places[half], rows[half])
    else:
        calls.stop(_any_of_them(error_))


def _keep(calls: Calls, places: Sequence[int], results: Sequence[Any], *, wrote: bool) -> None:
    changes = calls.changes
    calls.running.difference_update(places)
    for place, result in zip(places, results, strict=True):
        if wrote and result is not DELETE:
            changes.wrote_elsewhere.add(place)
        try:
            if (size := keep_patch(changes.writes, place, result)) is not None:
                changes.nbytes += size
            elif isinstance(result, BaseException):
                calls.raised(result, place, left_no_trace=not wrote)
            elif result is not None:
                calls.keep(place, result)
        except RefusedError as error:
            calls.raised(error, place, left_no_trace=not wrote)


def _one_for_each(returned: Any, given: Sequence[Row], passed: Sequence[Row]) -> Sequence[Any]:
    if isinstance(returned, Mapping | Set | str | bytes) or not isinstance(returned, Iterable):
        raise RefusedError(
            f"the function returned {shown(returned)}. It must return a list with one result for "
            "each row, in their order: a patch, None, DELETE or an exception."
        )
    results = list(returned)
    if passed is not given and not _are_identical(passed, given):
        raise RefusedError(
            "the function reordered or resized its list of rows, so its results cannot be matched "
            "to them. Work on a copy, and return the results in the order of the rows."
        )
    if len(results) != len(given):
        raise RefusedError(
            f"the function returned {len(results):,} results for {len(given):,} rows. It must "
            "return one for each, in their order. None leaves a row as it is."
        )
    return results


def _are_identical(ones: Sequence[Row], others: Sequence[Row]) -> bool:
    return len(ones) == len(others) and all(map(operator.is_, ones, others))


def _is_limit(error: BaseException) -> bool:
    return isinstance(error, LimitExceededError)


def _any_of_them(cause: BaseException) -> BulkError:
    error = BulkError()
    error.__cause__ = cause
    return error
