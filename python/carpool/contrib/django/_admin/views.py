"""The list, a backfill's own page, and the requests that steer one."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from django.contrib import admin, messages
from django.contrib.admin.utils import quote, unquote
from django.core.exceptions import PermissionDenied
from django.core.paginator import Paginator
from django.db import DEFAULT_DB_ALIAS, connections, transaction
from django.http import Http404, HttpRequest, HttpResponse, HttpResponseRedirect
from django.template.response import TemplateResponse
from django.urls import URLPattern, path, reverse
from django.views.decorators.http import require_POST, require_safe

from carpool.contrib.django._admin.backfills import Entry, find_entry, list_entries
from carpool.contrib.django._admin.chart import chart_of
from carpool.contrib.django.models import Backfill
from carpool.migrations import Change, SetupError

_PAGE_ROWS = 50
_LONGEST_VALUE = 300
_EFFECTS = {"pause": "Paused", "resume": "Resumed", "cancel": "Cancelled"}
_URLS = "carpool_django_backfill"


class BackfillAdmin(admin.ModelAdmin):  # type: ignore[type-arg]
    def has_view_permission(self, request: HttpRequest, obj: object = None) -> bool:
        return _may(request, "view") or _may(request, "control")

    def has_add_permission(self, request: HttpRequest) -> bool:
        return False

    def has_change_permission(self, request: HttpRequest, obj: object = None) -> bool:
        return False

    def has_delete_permission(self, request: HttpRequest, obj: object = None) -> bool:
        return False

    def get_urls(self) -> list[URLPattern]:
        def page(route: str, view: Callable[..., HttpResponse], name: str) -> URLPattern:
            view = self.admin_site.admin_view(view)
            # carpool has its own connection, which on SQLite would wait for the request's.
            for alias in connections:
                view = transaction.non_atomic_requests(alias)(view)
            return path(route, view, name=f"{_URLS}_{name}")

        # The admin's index and log link to the first two by these names.
        return [
            page("", require_safe(self._list), "changelist"),
            page("<path:name>/change/", require_safe(self._detail), "change"),
            page("<path:name>/control/", require_POST(self._control), "control"),
        ]

    def _list(self, request: HttpRequest) -> HttpResponse:
        self._require_view(request)
        entries, problems = list_entries()
        return self._render(
            request,
            "list",
            title="Backfills",
            rows=[self._linked(each) for each in entries],
            problems=problems,
            is_live=any(each.status.runner for each in entries),
        )

    def _detail(self, request: HttpRequest, name: str) -> HttpResponse:
        self._require_view(request)
        try:
            entry = self._entry(request, name)
            migrations, status = entry.migrations, entry.status
            skipped = migrations.skipped_sync(status.name) if status.skipped else []
            chart = chart_of(migrations.history_sync(status.name))
            diff = _paged(request, "diff", status.undoable, functools.partial(_changes, entry))
        except SetupError as error:
            return self._back(request, error)
        return self._render(
            request,
            "detail",
            title=status.name,
            row=self._linked(entry),
            chart=chart,
            diff=diff,
            skipped=_paged(
                request,
                "skipped",
                len(skipped),
                lambda first, end: [(_shown(each.key), each.error) for each in skipped[first:end]],
            ),
            is_live=bool(status.runner),
        )

    def _control(self, request: HttpRequest, name: str) -> HttpResponse:
        if not _may(request, "control"):
            raise PermissionDenied
        if (action := request.POST.get("action", "")) not in _EFFECTS:
            return HttpResponse(status=400)
        try:
            entry = self._entry(request, name)
            name = entry.status.name
            if action in entry.actions:
                getattr(entry.migrations, f"{action}_sync")(name)
                self.log_change(request, Backfill(name=name), f"{_EFFECTS[action]}.")
                self.message_user(request, _effect(action, entry))
            else:
                text = f"“{name}” is {entry.state}, so there is nothing to {action}."
                self.message_user(request, text, messages.WARNING)
        except SetupError as error:
            return self._back(request, error)
        is_from_list = request.POST.get("from") == "list"
        return HttpResponseRedirect(self._url("changelist" if is_from_list else "change", entry))

    def _require_view(self, request: HttpRequest) -> None:
        if not self.has_view_permission(request):
            raise PermissionDenied

    def _entry(self, request: HttpRequest, name: str) -> Entry:
        entry = find_entry(request.GET.get("database", DEFAULT_DB_ALIAS), unquote(name))
        if entry is None:
            raise Http404("There is no such backfill.")
        return entry

    def _back(self, request: HttpRequest, error: SetupError) -> HttpResponse:
        self.message_user(request, str(error), messages.ERROR)
        return HttpResponseRedirect(self._url("changelist"))

    def _url(self, view: str, entry: Entry | None = None) -> str:
        name, site = f"admin:{_URLS}_{view}", self.admin_site.name
        if entry is None or view == "changelist":
            return reverse(name, current_app=site)
        url = reverse(name, args=[quote(entry.status.name)], current_app=site)
        return f"{url}?{entry.query}" if entry.query else url

    def _linked(self, entry: Entry) -> dict[str, object]:
        urls = {"url": self._url("change", entry), "control_url": self._url("control", entry)}
        return {"entry": entry, "status": entry.status, **urls}

    def _render(self, request: HttpRequest, template: str, **context: object) -> HttpResponse:
        request.current_app = self.admin_site.name
        context |= {"opts": self.opts, "may_control": _may(request, "control")}
        return TemplateResponse(
            request,
            f"admin/carpool_django/{template}.html",
            self.admin_site.each_context(request) | context,
        )


def _may(request: HttpRequest, action: str) -> bool:
    user: Any = request.user
    return bool(user.has_perm(f"carpool_django.{action}_backfill"))


def _effect(action: str, entry: Entry) -> str:
    name, is_running = f"“{entry.status.name}”", bool(entry.status.runner)
    if action == "cancel":
        return f"{name} will stop after its batch."
    if action == "pause":
        return f"{name} will wait {'after its batch, ' * is_running}until it is resumed."
    return f"{name} goes on." if is_running else f"{name} is no longer paused. It is not running."


@dataclass(frozen=True)
class _Paged:
    rows: Sequence[Any]
    summary: str
    previous: str | None
    next: str | None


def _paged(
    request: HttpRequest, name: str, total: int, rows: Callable[[int, int], Sequence[Any]]
) -> _Paged | None:
    """The page that the parameter `name` asks for."""
    if not total:
        return None
    page = Paginator(range(total), _PAGE_ROWS).get_page(request.GET.get(name))

    def link(number: int) -> str | None:
        query = request.GET.copy()
        query[name] = str(number)
        return f"?{query.urlencode()}#{name}" if number in page.paginator.page_range else None

    first, last = page.start_index(), page.end_index()
    summary = f"{first:,} to {last:,} of {total:,}"
    return _Paged(rows(first - 1, last), summary, link(page.number - 1), link(page.number + 1))


def _changes(entry: Entry, first: int, end: int) -> list[dict[str, object]]:
    changes = entry.migrations.diff_sync(entry.status.name, offset=first, limit=end - first)
    return [
        {"change": each, "key": _shown(each.key), "columns": _columns(each)} for each in changes
    ]


def _columns(change: Change) -> list[tuple[str, ...]]:
    """Each one's name, its old value and its new one."""
    sides = change.before or {}, change.values or {}
    return [
        (name, *(_shown(side[name]) if name in side else "" for side in sides))
        for name in sides[0] | sides[1]
    ] or [("", "", "")]


def _shown(value: object) -> str:
    """Text is in quotes, so that it is not taken for a number or for NULL."""
    text = "NULL" if value is None else repr(value) if isinstance(value, str) else str(value)
    return text if len(text) <= _LONGEST_VALUE else f"{text[:_LONGEST_VALUE]}…"
