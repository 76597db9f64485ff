"""A model or a QuerySet means the same rows and values as it does to Django."""

import shutil
from pathlib import Path

import pytest

from tests.contrib.django.conftest import settings_of


@pytest.mark.parametrize(
    ("store", "use_tz"),
    [("sqlite", True), ("postgres", True), ("postgres", False), ("mysql", True), ("mariadb", True)],
)
def test_the_zoo(request, shop, store, use_tz):
    settings = settings_of(request.getfixturevalue(store))
    if store == "sqlite":
        settings["TEST"] = {"NAME": str(shop.folder / "test.db")}
    shop.use(settings)
    shutil.copytree(Path(__file__).with_name("zoo"), shop.folder / "zoo")
    shop.append(
        "site_/settings.py",
        f"""
        INSTALLED_APPS = ["django.contrib.contenttypes", "zoo"]
        MIGRATION_MODULES = {{"contenttypes": None}}
        USE_TZ, TIME_ZONE = {use_tz}, "Asia/Tokyo"
        """,
    )
    assert "Ran 16 tests" in shop.manage("test", "--noinput", "zoo.cases")
