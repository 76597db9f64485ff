"""The admin page of the example project: in Chromium, and through Django's test client."""

import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.contrib.django.conftest import Shop
from tests.servers import free_port, wait_until

EXAMPLE = Path(__file__).parents[3] / "examples" / "django_admin"
ODD = """
HOSTILE = '<img src=x onerror="window.hacked=1">'

@migrations.define(
    f"-a/b?{HOSTILE}", Customer, skip_on=KeyError, initial_batch_size=2, reversible=True
)
def odd(ctx, customer):
    if customer["id"] == 2:
        return {"last": HOSTILE}
    raise (KeyError if customer["id"] == 1 else RuntimeError)(HOSTILE)
"""
CASES = """
import io

from django.contrib.admin.models import LogEntry
from django.contrib.auth.models import Permission, User
from django.core.management import call_command
from django.db import connection
from django.test import Client, TransactionTestCase

from shop.backfills import migrations

LIST = "/admin/carpool_django/backfill/"
PAGE, CONTROL = f"{LIST}purge/change/", f"{LIST}purge/control/"
PAUSE = {"action": "pause"}


def state():
    return migrations.status_sync("purge")[0].state


class Access(TransactionTestCase):
    def tearDown(self):
        migrations.forget_sync("purge")

    def log_in(self, *permissions, **options):
        user = User.objects.create(username=str(permissions), **{"is_staff": True} | options)
        user.user_permissions.set(Permission.objects.filter(codename__in=permissions))
        self.client.force_login(user)
        return user

    def codes(self):
        pages = [self.client.get(url) for url in (LIST, PAGE)]
        return [each.status_code for each in (*pages, self.client.post(CONTROL, PAUSE))]

    def test_each_permission(self):
        self.assertEqual(self.codes(), [302] * 3)
        self.log_in("view_backfill", "control_backfill", is_staff=False)
        self.assertEqual(self.codes(), [302] * 3)
        self.log_in()
        self.assertEqual(self.codes(), [403] * 3)
        self.assertNotContains(self.client.get("/admin/"), "Backfills")
        self.log_in("view_backfill")
        self.assertEqual(self.codes(), [200, 200, 403])
        self.assertNotContains(self.client.get(LIST), "Pause")
        self.assertEqual((state(), LogEntry.objects.count()), ("not_started", 0))

        user = self.log_in("control_backfill")
        self.assertEqual(self.codes(), [200, 200, 302])
        entry = LogEntry.objects.get()
        self.assertEqual((state(), entry.user, entry.get_admin_url()), ("paused", user, PAGE))

    def test_only_a_post_with_its_token_controls(self):
        user = self.log_in(is_superuser=True)
        strict = Client(enforce_csrf_checks=True)
        strict.force_login(user)
        self.assertEqual(strict.post(CONTROL, PAUSE).status_code, 403)
        self.assertEqual(self.client.get(CONTROL, PAUSE).status_code, 405)
        for action in "run", "forget", "":
            self.assertEqual(self.client.post(CONTROL, {"action": action}).status_code, 400)
        refused = self.client.post(CONTROL, {"action": "cancel"}, follow=True)
        self.assertContains(refused, "nothing to cancel")
        self.assertEqual((state(), LogEntry.objects.count()), ("not_started", 0))

    def test_what_is_not_there(self):
        self.log_in(is_superuser=True)
        for url in f"{LIST}absent/change/", f"{LIST}%00/change/", f"{PAGE}?database=absent":
            self.assertEqual(self.client.get(url).status_code, 404)
        self.assertEqual(self.client.get(f"{PAGE}?skipped=x&diff=-1").status_code, 200)

    def test_it_has_no_table(self):
        self.assertNotIn("carpool_django_backfill", connection.introspection.table_names())
        call_command("makemigrations", check=True, verbosity=0)
        for everything in False, True:
            call_command("dumpdata", all=everything, stdout=io.StringIO())
"""


@pytest.fixture
def example(tmp_path):
    return Shop(shutil.copytree(EXAMPLE, tmp_path / "example"))


def test_who_may_do_what(example):
    example.write("cases.py", CASES)
    more = 'DATABASES["default"] |= {"TEST": {"NAME": "test.db"}, "ATOMIC_REQUESTS": True}'
    example.append("settings.py", more)
    assert "Ran 4 tests" in example.manage("test", "cases")


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture
def site(example):
    example.append("shop/backfills.py", ODD)
    example.replace("shop/management/commands/demo.py", '"initials":', '"initials", odd:')
    example.replace(
        "shop/management/commands/demo.py", "import migrations", "import migrations, odd"
    )
    command = [sys.executable, "manage.py", "demo", str(port := free_port())]
    with subprocess.Popen(command, cwd=example.folder) as server:
        try:
            wait_until(lambda: server.poll() is not None or is_listening(port), "the demo")
            yield f"http://127.0.0.1:{port}/"
        finally:
            server.kill()


@pytest.fixture
def page():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs Chromium")
    with playwright.sync_playwright() as driver:
        offline = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        browser = driver.chromium.launch(executable_path=chromium, args=[offline])
        page = browser.new_page()
        page.set_default_timeout(60_000)
        yield page
        browser.close()


def test_an_operators_visit(page, site, tmp_path):
    from playwright.sync_api import expect

    expect.set_options(timeout=60_000)
    requests, errors = [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("pageerror", errors.append)

    def visit(name):
        page.locator(".breadcrumbs").get_by_role("link", name="Backfills").or_(
            page.get_by_role("heading", name="Backfills")
        ).click()
        page.locator("#carpool-backfills").get_by_role("link", name=name).click()

    def photograph(name):
        """In both themes, of which the page's colours must be the theme's own."""
        colours = set()
        for theme in "dark", "light":
            page.emulate_media(color_scheme=theme)
            page.screenshot(path=tmp_path / f"{name}-{theme}.png", full_page=True)
            colours.add(page.locator(".state").first.evaluate("e => getComputedStyle(e).color"))
        assert len(colours) == 2

    page.goto(f"{site}admin/")
    for field in "Username", "Password":
        page.get_by_label(field).fill("admin")
    page.get_by_role("button", name="Log in").click()
    page.get_by_role("link", name="Backfills").click()

    row = page.get_by_role("row").filter(has_text="scores")
    expect(row).to_contain_text("rows/s")
    page.evaluate("window.unreloaded = true")
    scanned = row.locator(".number").first
    expect(scanned).not_to_have_text(scanned.inner_text())
    assert page.evaluate("window.unreloaded")
    expect(page.get_by_text("could not be refreshed")).to_be_hidden()
    photograph("list")

    row.get_by_role("button", name="Pause").click()
    expect(row.locator(".state")).to_have_text("paused")
    row.get_by_role("button", name="Resume").click()
    expect(row.locator(".state")).to_have_text("running")
    visit("scores")
    page.get_by_role("button", name="Cancel").click()
    expect(page.locator(".state")).to_have_text("cancelled")
    expect(page.locator("pre")).to_have_text("python manage.py carpool run scores")

    visit("initials")
    expect(page.locator("svg circle.failure").first).to_be_visible()
    photograph("chart")

    visit("phones")
    expect(page.locator("#skipped tbody tr")).to_have_count(50)
    page.locator("#skipped").get_by_role("link", name="Next").click()
    expect(page.locator("#skipped")).to_contain_text("51 to 71 of 71")
    page.locator("#diff").get_by_role("link", name="Next").click()
    expect(page.locator("#diff")).to_contain_text("51 to 100 of 4,929")
    first = ["patch", "shop_customer", "51", "phone", "'44 20 7946 0051'", "'+442079460051'"]
    expect(page.locator("#diff tbody").first.locator("td")).to_have_text(first)
    expect(page.locator("#skipped")).to_contain_text("51 to 71")
    photograph("partial")

    visit("-a/b?<img")
    expect(page.locator("pre.failure")).to_contain_text("<img src=x")
    for section in "#skipped", "#diff":
        expect(page.locator(section)).to_contain_text("<img src=x")
    photograph("failed")
    page.get_by_role("button", name="Pause").click()
    expect(page.locator(".messagelist")).to_contain_text("<img src=x")

    page.goto(f"{site}admin/")
    expect(page.locator("#recent-actions-module li")).to_have_count(4)
    assert [url for url in requests if not url.startswith(site) or url.endswith("/x")] == []
    assert errors == []
