"""Names, URLs, keys and limits, as people give them. Only loopback is ever contacted."""

import sys

import pytest

from carpool.migrations import ConvexDeployment, Migrations, SetupError
from tests.convex.deployments import KEY, NAME


@pytest.mark.parametrize(
    ("given", "name"),
    [
        (NAME, NAME),
        (f" {NAME}\n", NAME),
        ("migrations.ts:addPriority", NAME),
        ("./migrations.js:addPriority", NAME),
        ("internal.migrations.addPriority", NAME),
        ("internal.jobs.v2.addPriority", "jobs/v2:addPriority"),
        ("jobs/v2.1:addPriority", "jobs/v2.1:addPriority"),
        ("jobs/backfill:default", "jobs/backfill"),
    ],
)
def test_a_name_is_the_one_that_the_component_stores(deployment, given, name):
    answer = deployment.post("carpool:status", kind="query", name=given)

    assert answer.get("value", {}).get("name") == name or f"function {name}." in answer["errorData"]
    assert Migrations().convex(given).name == name


@pytest.mark.parametrize(
    "name", ["", "a:b:c", "a b:c", "a//b:c", "../a:b", "a:", "a" * 100_000], ids=range(7)
)
def test_a_bad_name(deployment, name):
    assert "its file and its export" in deployment.post("carpool:run", names=[name])["errorData"]
    with pytest.raises(SetupError, match="its file and its export"):
        Migrations().convex(name)


def test_two_spellings_are_one_migration():
    migrations = Migrations()
    migrations.convex(NAME)

    with pytest.raises(ValueError, match="already defined"):
        migrations.convex("migrations.js:addPriority")


@pytest.mark.parametrize(
    ("given", "url"),
    [
        (" HTTPS://Otter.Example/ ", "https://otter.example"),
        ("http://[::1]:3210", "http://[::1]:3210"),
        ("http://convex_backend:3210/Prefix/", "http://convex_backend:3210/Prefix"),
    ],
)
def test_urls(given, url):
    assert ConvexDeployment(given).url == url


@pytest.mark.parametrize(
    "url",
    ["", "otter.example", "ftp://otter.example", "http://h:99999", "http://[:]", "http://h?a=1"],
)
def test_a_bad_url(url):
    with pytest.raises(SetupError, match="must be a deployment's URL"):
        ConvexDeployment(url)


def test_the_url_of_http_actions_points_to_the_right_one():
    with pytest.raises(SetupError, match=r"Use https://otter\.convex\.cloud instead"):
        ConvexDeployment("https://otter.convex.site")


@pytest.mark.parametrize(
    "variables",
    [
        {"CONVEX_URL": "{url}/", "CONVEX_DEPLOY_KEY": "{key}\n"},
        {"CONVEX_URL": '"{url}"', "CONVEX_SELF_HOSTED_ADMIN_KEY": "'{key}'"},
        {
            "CONVEX_URL": "{url}",
            "CONVEX_DEPLOY_KEY": "{key}",
            "CONVEX_SELF_HOSTED_URL": "http://127.0.0.1:1",
            "CONVEX_SELF_HOSTED_ADMIN_KEY": "another",
        },
        {
            "CONVEX_URL": "",
            "CONVEX_DEPLOY_KEY": "another",
            "CONVEX_SELF_HOSTED_URL": "{url}",
            "CONVEX_SELF_HOSTED_ADMIN_KEY": "{key}",
        },
    ],
)
def test_each_url_gets_its_own_key_from_the_environment(
    deployment, database, monkeypatch, variables
):
    migrations = deployment.migrations(database, url=None, key=None)
    for variable, value in variables.items():
        monkeypatch.setenv(variable, value.format(url=deployment.url, key=KEY))

    assert migrations.run_sync()[0].state == "done"


@pytest.mark.parametrize(("absent", "variable"), [("url", "CONVEX_URL"), ("key", "DEPLOY_KEY")])
def test_what_is_absent_is_named(deployment, database, absent, variable):
    with pytest.raises(SetupError, match=f"Set .*{variable}"):
        deployment.migrations(database, **{absent: None}).run_sync()

    assert deployment.requests() == []


@pytest.mark.parametrize(
    ("limits", "message"),
    [({"querys": 5}, "Did you mean 'queries'"), ({"queries": 0}, "above zero"), (5, "a mapping")],
)
def test_bad_limits(limits, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Migrations().convex(NAME, limits=limits)


def test_without_httpx(monkeypatch):
    monkeypatch.setitem(sys.modules, "httpx", None)

    with pytest.raises(ImportError, match=r"convex.? extra"):
        ConvexDeployment("http://127.0.0.1:1", key=KEY).started_sync()
