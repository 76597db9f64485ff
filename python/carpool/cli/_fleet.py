"""`--schema`: a command on each of many tenants, which does not stop at one that fails."""

import asyncio
import contextlib
import functools
import inspect
import io
import itertools
import json
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from operator import itemgetter
from typing import Any

import typer

from carpool import Signal
from carpool.cli import _flags as flags
from carpool.cli import _report
from carpool.cli._choosing import defining, unknown
from carpool.cli._series import chosen_to_run, logging_to, stopped_by_signals
from carpool.cli._status import changes, merged, show
from carpool.cli._terminal import Exit, Terminal, count, printable, stdout_to_stderr
from carpool.migrations import (
    MigrationFailedError,
    MigrationIncompleteError,
    Migrations,
    SetupError,
    Status,
)

# The exit status of a fleet is the first of these that any tenant has.
_WORST_FIRST = Exit.FAILED, Exit.WRONG_USAGE, Exit.NOT_FINISHED, Exit.DONE


@dataclass
class _Tenant:
    schema: str
    found: list[Migrations]
    statuses: list[Status] = field(default_factory=list)
    outcome: Exit = Exit.DONE
    complaint: str = ""

    def fail(self, outcome: Exit, complaint: object) -> None:
        self.outcome, self.complaint = _worst([self.outcome, outcome]), str(complaint)

    def labelled(self) -> list[Status]:
        return [replace(each, name=f"{self.schema}: {each.name}") for each in self.statuses]

    def records(self) -> list[dict[str, Any]]:
        """One that could not be asked still has a record, which says why."""
        records: list[dict[str, Any]] = json.loads(_report.as_json(self.statuses))
        if self.complaint and all(each.state == "done" for each in self.statuses):
            error = self.found[0].mask(self.complaint)
            records.append({"name": None, "state": "failed", "error": error})
        return [{"schema": self.schema} | record for record in records]


def _tenants(found: Sequence[Migrations], schemas: Sequence[str]) -> list[_Tenant]:
    patterns = [each.strip() for listed in schemas for each in listed.split(",")]
    if not all(patterns):
        raise SetupError("--schema has an empty name")
    tenants: dict[str, _Tenant] = {}
    for migrations in found:
        for schema in migrations.schemas_sync(*patterns):
            tenant = tenants.setdefault(schema, _Tenant(schema, []))
            tenant.found.append(migrations.using(schema=schema))
    return list(tenants.values())


def _worst(outcomes: Iterable[Exit]) -> Exit:
    return min(outcomes, key=_WORST_FIRST.index)


def run_command(
    found: Sequence[Migrations],
    names: Sequence[str] | None,
    *,
    schemas: Sequence[str],
    jobs: int,
    as_json: bool,
    **options: Any,
) -> Exit:
    """`options` are those of `Migrations.run`."""
    chosen_to_run(found, names, options)
    tenants = _tenants(found, schemas)
    if options.get("cursor") is not None and len(tenants) > 1:
        raise SetupError("--cursor belongs to one tenant, so give --schema one name")
    with stdout_to_stderr(as_json):
        terminal = Terminal(found)
        asyncio.run(_Fleet(terminal, names, options).run(tenants, jobs))
        if not options.get("dry_run"):
            show(terminal, iter([_labelled(tenants)]), watch=False, as_json=False)
    if as_json:
        print(_as_json(tenants))
    return _conclude(terminal, tenants)


class _Fleet:
    def __init__(
        self, terminal: Terminal, names: Sequence[str] | None, options: dict[str, Any]
    ) -> None:
        self._terminal, self._names, self._options = terminal, names, options
        self._started = time.monotonic()

    async def run(self, tenants: Sequence[_Tenant], jobs: int) -> None:
        """Each tenant has a thread, so that a function that blocks holds up no other."""
        loop, threads = asyncio.get_running_loop(), ThreadPoolExecutor(jobs, "carpool-tenant")
        with stopped_by_signals(self._terminal) as stop, logging_to(self._terminal):
            try:
                await asyncio.gather(
                    *(loop.run_in_executor(threads, self._run, each, stop) for each in tenants)
                )
            finally:
                stop.abort()
                threads.shutdown(wait=False, cancel_futures=True)

    def _run(self, tenant: _Tenant, stop: Signal) -> None:
        chosen = chosen_to_run(tenant.found, self._names, self._options)
        for migrations, group in itertools.groupby(chosen, itemgetter(0)):
            names, options = [name for _, name in group], self._remaining_options()
            if not tenant.outcome and (stop.aborted or options.get("max_time") == 0):
                tenant.fail(Exit.NOT_FINISHED, "the run was stopped before its turn")
            elif not tenant.outcome and any(s.stopped_by or s.waiting_for for s in tenant.statuses):
                tenant.fail(Exit.NOT_FINISHED, f"{names[0]} was not begun, after a cancel or pause")
            if tenant.outcome:
                note = "not reached by this run"
                tenant.statuses += [Status(name=name, note=note) for name in names]
            else:
                self._call(tenant, migrations, names, signal=stop, **options)
        self._tell(tenant)

    def _call(
        self, tenant: _Tenant, migrations: Migrations, names: list[str], **options: Any
    ) -> None:
        try:
            tenant.statuses += migrations.run_sync(*names, **options)
        except (MigrationFailedError, MigrationIncompleteError) as error:
            tenant.statuses += error.statuses
            is_failure = isinstance(error, MigrationFailedError)
            tenant.fail(Exit.FAILED if is_failure else Exit.NOT_FINISHED, error)
        except (Exception, SystemExit) as error:
            tenant.fail(Exit.FAILED, error if isinstance(error, SetupError) else repr(error))
            with contextlib.suppress(SetupError):
                tenant.statuses += migrations.status_sync(*names)
        if not tenant.outcome and any(status.failures for status in tenant.statuses):
            tenant.fail(Exit.FAILED, "some rows would fail")

    def _remaining_options(self) -> dict[str, Any]:
        """`max_time` is for the whole fleet."""
        if (max_time := self._options.get("max_time")) is None:
            return self._options
        return self._options | {"max_time": max(max_time - (time.monotonic() - self._started), 0)}

    def _tell(self, tenant: _Tenant) -> None:
        label = printable(tenant.schema)
        state = {Exit.DONE: "done", Exit.NOT_FINISHED: "not finished"}.get(tenant.outcome, "failed")
        previews = [each for each in tenant.statuses if each.preview is not None]
        lines = [f"{label}: {line}" for each in previews for line in _report.dry_run(each)]
        self._terminal.say("\n".join(lines) or f"{label}: {state}")


def status_command(
    found: Sequence[Migrations],
    names: Sequence[str] | None,
    *,
    schemas: Sequence[str],
    jobs: int,
    watch: bool,
    check: bool,
    as_json: bool,
) -> Exit:
    terminal, tenants = Terminal(found), _tenants(found, schemas)

    def look(*, check: bool = False) -> list[Status]:
        with ThreadPoolExecutor(jobs, "carpool-tenant") as threads:
            list(threads.map(functools.partial(_look, names=names or (), check=check), tenants))
        _add_missing(tenants, names or (), check=check)
        return _labelled(tenants)

    looks = changes(look) if watch else iter([look(check=check)])
    if as_json:
        for _ in looks:
            print(_as_json(tenants), flush=True)
    else:
        show(terminal, looks, watch=watch, as_json=False)
    if watch and check:
        look(check=True)
    return _conclude(terminal, tenants)


def _look(tenant: _Tenant, names: Sequence[str], *, check: bool) -> None:
    tenant.outcome, tenant.complaint, listed = Exit.DONE, "", {}
    for migrations in tenant.found:
        owners = {name: defining(tenant.found, name) or [migrations] for name in names}
        if not (asked := [name for name in names if migrations in owners[name]]) and names:
            continue
        try:
            if check:
                listed[migrations] = migrations.require_done_sync(*asked)
            else:
                statuses = migrations.status_sync()
                listed[migrations] = [each for each in statuses if not names or each.name in asked]
        except MigrationIncompleteError as error:
            listed[migrations] = error.statuses
            tenant.fail(Exit.NOT_FINISHED, error)
        except SetupError as error:
            tenant.fail(Exit.FAILED, error)
    tenant.statuses = merged(tenant.found, listed)


def _add_missing(tenants: Sequence[_Tenant], names: Sequence[str], *, check: bool) -> None:
    """With no file, only the other tenants tell what one has yet to start."""
    known = dict.fromkeys(status.name for tenant in tenants for status in tenant.statuses)
    answered = [tenant for tenant in tenants if tenant.outcome != Exit.FAILED]
    for name in names:
        if name not in known and answered:
            raise unknown("migration", name, known)
    for tenant in answered:
        own = {status.name for status in tenant.statuses}
        missing = [name for name in known if name not in own]
        tenant.statuses += [Status(name=name) for name in missing]
        if check and missing:
            tenant.fail(Exit.NOT_FINISHED, f"not started: {', '.join(missing)}")


def _labelled(tenants: Sequence[_Tenant]) -> list[Status]:
    return [status for tenant in tenants for status in tenant.labelled()]


def _as_json(tenants: Sequence[_Tenant]) -> str:
    return json.dumps([record for tenant in tenants for record in tenant.records()])


def _conclude(terminal: Terminal, tenants: Sequence[_Tenant]) -> Exit:
    if left := [tenant for tenant in tenants if tenant.outcome]:
        lines = [f"{tenant.schema}: {tenant.complaint}" for tenant in left]
        lines.append(f"Not done: {len(left):,} of {count(len(tenants), 'schema')}.")
        terminal.complain("\n".join(lines))
    return _worst(tenant.outcome for tenant in tenants)


def for_each_schema(
    command: Callable[..., Any], find: Callable[..., list[Migrations]]
) -> Callable[..., Any]:
    """Give `--schema` to a command that works on one tenant. It then takes them in turn."""

    @functools.wraps(command)
    def repeated(context: typer.Context, schemas: list[str] | None = None, **given: Any) -> Any:
        if not schemas:
            return command(context, **given)
        as_json = given.get("as_json", False)
        found = find(context, given["file"], given["db"], given["state_schema"], as_json, schemas)
        terminal, tenants, answers = Terminal(found), _tenants(found, schemas), {}
        if "output" in given and len(tenants) > 1:
            raise SetupError("there is one output file, so give --schema one name")
        for tenant in tenants:
            context.obj, printed = tenant.found, io.StringIO()
            if not as_json:
                terminal.say(
                    f"{'-- ' * given.get('sql', False)}{printable(tenant.schema)}:", "bold"
                )
            try:
                with contextlib.redirect_stdout(printed) if as_json else contextlib.nullcontext():
                    if outcome := command(context, **given | {"file": None}):
                        tenant.fail(outcome, "see above")
            except SetupError as error:
                tenant.fail(Exit.FAILED, error)
            answers[tenant.schema] = json.loads(printed.getvalue() or "null")
        if as_json:
            print(json.dumps(answers))
        return _conclude(terminal, tenants)

    signature = inspect.signature(command)
    option = inspect.Parameter(
        "schemas", inspect.Parameter.KEYWORD_ONLY, default=None, annotation=flags.Schemas
    )
    repeated.__annotations__ = command.__annotations__ | {"schemas": flags.Schemas}
    repeated.__signature__ = signature.replace(  # type: ignore[attr-defined]
        parameters=[*signature.parameters.values(), option]
    )
    return repeated
