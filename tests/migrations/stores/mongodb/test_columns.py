"""What `columns` leaves out of a document is neither read nor lost."""

import pytest

from carpool.migrations import UNSET, Limits
from tests.migrations.helpers import failure, unhurried

ADDRESS = {"zip": "1", "street": "Elm", "geo": {"lat": 1, "lon": 2}}
LINES = ["loose", {"price": 1, "sku": "a"}, {"price": 2, "sku": "b"}]
DOCUMENT = {"_id": 1, "address": ADDRESS, "lines": LINES}
COLUMNS = ["address.zip", "address.geo.lat", "lines.price"]


def defined(mongo, function, **options):
    mongo.create("items", [DOCUMENT])
    migrations = unhurried(mongo.url)
    migrations.define("m", "items", columns=COLUMNS, **options)(function)
    return migrations


@pytest.mark.parametrize("external", [False, True])
@pytest.mark.parametrize(
    ("patch", "address"),
    [
        (lambda row: row, ADDRESS),
        (lambda row: {"address": row["address"] | {"zip": "2"}}, ADDRESS | {"zip": "2"}),
        (lambda row: {"address": row["address"] | {"city": "X"}}, ADDRESS | {"city": "X"}),
        (lambda row: {"address.geo": {"lat": 5}}, ADDRESS | {"geo": {"lat": 5, "lon": 2}}),
        (lambda row: {"address": {"geo": {}}}, {"street": "Elm", "geo": {"lon": 2}}),
        (lambda row: {"address.geo": UNSET}, {"zip": "1", "street": "Elm"}),
    ],
)
def test_the_other_fields_stay(mongo, patch, address, external):
    defined(mongo, lambda ctx, row: patch(row) | {"n": 1}, external=external).run_sync()
    assert mongo.rows("items") == [DOCUMENT | {"address": address, "n": 1}]


@pytest.mark.parametrize(
    "patch",
    [
        {"lines": [{"price": 2}, {"price": 1}]},
        {"lines.1": {"price": 3}},
        {"address": "1"},
        {"address": {"zip": "1"}},
    ],
)
def test_what_would_erase_them_is_refused(mongo, patch):
    failure(defined(mongo, lambda ctx, row: patch), match="would erase the rest")
    assert mongo.rows("items") == [DOCUMENT]


@pytest.mark.parametrize(
    "write",
    [lambda ctx, row: ctx.patch("items", 1, row), lambda ctx, row: ctx.upsert("items", row)],
)
def test_ctx_cannot_erase_them_either(mongo, write):
    async def echo(ctx, row):
        await write(ctx, row)

    failure(defined(mongo, echo), match="would erase the rest")
    assert mongo.rows("items") == [DOCUMENT]


def test_an_external_function_reads_only_its_columns(mongo):
    mongo.items(2, blob=lambda key: ["x" * 200_000])
    migrations = unhurried(mongo.url, limits=Limits(time=None, bytes_read=50_000))

    @migrations.define("m", "items", columns=["n"], external=True)
    def count(ctx, row):
        return {"n": len(row)}

    migrations.run_sync()
    assert mongo.column() == [2, 2]


def test_a_value_that_is_no_subdocument_is_not_overwritten_unread(mongo):
    mongo.create("items", [{"_id": 1}, {"_id": 2, "address": "1 Elm"}])
    migrations = unhurried(mongo.url)
    migrations.define("m", "items", columns=COLUMNS)(lambda ctx, row: {"address": {"zip": "1"}})
    assert failure(migrations, fixed_batch_size=1).key == 2
    assert mongo.column("address") == [{"zip": "1"}, "1 Elm"]
