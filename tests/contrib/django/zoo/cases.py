"""These run under `manage.py test`, so that they meet Django's own test databases."""

import datetime
import uuid
from decimal import Decimal

from django.conf import settings
from django.db import connection
from django.db.models import Count, Exists, F, OuterRef, Q, signals
from django.db.models.functions import Length
from django.test import TransactionTestCase
from zoo.models import (
    AnyPlace,
    Comment,
    Mood,
    OpenPlace,
    Photo,
    Pizzeria,
    Place,
    Post,
    Restaurant,
    Thing,
    Town,
)

from carpool.contrib.django import Migrations
from carpool.migrations import DELETE, Limits, MigrationFailedError, Range, SetupError

ZONE = datetime.timezone(datetime.timedelta(hours=2)) if settings.USE_TZ else None
VALUES = {
    "secret": "s3cret",
    "mood": Mood.SAD,
    "moment": datetime.datetime(2024, 2, 29, 1, 2, 3, 4, ZONE),
    "day": datetime.date(2024, 2, 29),
    "time": datetime.time(1, 2, 3),
    "span": datetime.timedelta(days=2, seconds=3),
    "price": Decimal("12.50"),
    "ratio": 0.5,
    "flag": True,
    "data": b"\0\xff",
    "address": "::1",
    "document": {"a": [1, None]},
    "encoded": "text",
    "file": "a/b.txt",
    "other_id": uuid.UUID(int=1),
}
ODD = "it's \\ 100% :odd"


def stored(table="zoo_thing"):
    with connection.cursor() as cursor:
        cursor.execute(f"SELECT * FROM {table} ORDER BY 1")
        names = [column[0] for column in cursor.description]
        return [dict(zip(names, row, strict=True)) for row in cursor.fetchall()]


def differing(one, other):
    return {name for name in one if one[name] != other[name]}


def places():
    red, odd = Town.objects.create(id=1, name="red"), Town.objects.create(id=2, name=ODD)
    Place.objects.create(id=11, name="park")
    Place.objects.create(id=12, name="ruin", closed=True, town=red)
    Restaurant.objects.create(id=13, name="inn", town=red, secret="i", dish="stew")
    Pizzeria.objects.create(id=14, name="forno", town=odd)


class Case(TransactionTestCase):
    available_apps = ("zoo", "django.contrib.contenttypes")

    def setUp(self):
        self.migrations = Migrations(limits=Limits(time="30s"))

    def tearDown(self):
        for name in self.migrations.definitions:
            self.migrations.forget_sync(name)

    def run_(self, table, function, **options):
        name = f"m{len(self.migrations.definitions)}"
        self.migrations.define(name, table, **options)(function)
        return self.migrations.run_sync(name)[0]

    def delete(self, table):
        name = f"m{len(self.migrations.definitions)}"
        return self.migrations.run_sync(self.migrations.delete(name, table))[0]


class Values(Case):
    def setUp(self):
        super().setUp()
        self.thing = Thing.objects.create(id=uuid.UUID(int=1), **VALUES)

    def test_are_read_and_stored_as_the_orm_does(self):
        Thing.objects.create(id=uuid.UUID(int=2))
        wanted, seen = list(Thing.objects.order_by("id").values(*VALUES)), []

        def copy(ctx, row):
            seen.append({name: row[name] for name in VALUES})
            return VALUES if row["id"] == uuid.UUID(int=2) else None

        self.run_("zoo.Thing", copy)
        self.assertEqual(seen, wanted)
        self.assertTrue(all(map(isinstance, seen[0].values(), map(type, wanted[0].values()))))
        self.assertEqual(differing(*stored()), {"id", "made", "secret"})
        self.assertEqual([each.secret for each in Thing.objects.all()], ["s3cret"] * 2)

    def test_a_whole_row_keeps_what_it_did_not_change(self):
        (before,) = stored()
        self.run_(Thing, lambda ctx, row: {**row, "encoded": [VALUES["day"]]})
        self.assertEqual(differing(before, *stored()), {"encoded"})
        self.assertEqual(Thing.objects.get().encoded, ["2024-02-29"])

    def test_a_name_stays_raw(self):
        self.run_("zoo_thing", lambda ctx, row: {"code": row["secret"][9:]})
        self.assertEqual(Thing.objects.get().code, b"s3cret".hex())

    def test_filters_and_ranges_take_them(self):
        equal = {name: value for name, value in VALUES.items() if name != "secret"}
        rows = Thing.objects.filter(**equal, document__a__0=1, moment__year=2024, day__month=2)
        rows = rows.filter(file__regex=r"b\.txt$")
        Thing.objects.create(flag=True, moment=VALUES["moment"] - datetime.timedelta(seconds=1))
        self.assertEqual(self.run_(rows, lambda ctx, row: {"code": "x"}).changed, 1)
        ranges = Range("by_flag", eq={"flag": True}, gte=VALUES["moment"], lte=VALUES["moment"])
        self.assertEqual(self.run_(Thing, lambda ctx, row: {"ratio": 1}, ranges=ranges).changed, 1)

    def test_ctx_converts_and_fills_in_defaults(self):
        async def use(ctx, row):
            key = await ctx.insert("zoo.Thing", {"code": "a", **VALUES})
            self.assertEqual(await ctx.upsert(Thing, {"code": "a", "ratio": 2}, on="code"), key)
            self.assertTrue(await ctx.patch(Thing, key, {"secret": "new"}))
            self.assertEqual(await ctx.find(Thing, id=key), [await ctx.get(Thing, key)])
            self.assertEqual((await ctx.get(Thing, row["id"]))["secret"], "s3cret")

        self.run_(Thing, use, idempotent=True, where="code IS NULL")
        made = Thing.objects.get(code="a")
        self.assertEqual((made.secret, made.ratio, made.note), ("new", 2, ""))

    def test_an_instance_writes_only_what_changed(self):
        def edit(ctx, thing):
            thing.document["a"].append(2)
            thing.note = thing.secret + thing.file.name
            return thing

        def fail(**_):
            raise AssertionError("a signal ran")

        (before,) = stored()
        signals.pre_save.connect(fail)
        self.addCleanup(signals.pre_save.disconnect, fail)
        self.run_(Thing, edit, instances=True)
        self.assertEqual(differing(before, *stored()), {"document", "remark"})
        self.assertEqual(Thing.objects.get().note, "s3creta/b.txt")
        self.assertEqual(self.run_(Thing, lambda ctx, thing: thing, instances=True).changed, 0)

    def test_what_cannot_be_converted_is_refused(self):
        Town.objects.create(name="red")
        for table, patch, reason in [
            (Thing, {"ratio": F("ratio") + 1}, "expression"),
            (Town, {"motto": "plain"}, "converts 'motto' with SQL"),
        ]:
            with self.assertRaisesRegex(MigrationFailedError, reason):
                self.run_(table, lambda ctx, row, patch=patch: patch)


class Rows(Case):
    def test_each_query_selects_its_own(self):
        places()
        every = Place.everything
        for rows in [
            Place.objects.all(),
            Place.objects,
            OpenPlace.objects.order_by("town__name").select_related("town"),
            every.none(),
            every.filter(id__in=[]),
            every.filter(name__in={"inn", "park", "x"}),
            every.filter(town__name=ODD),
            every.filter(town__name__contains="100%"),
            every.filter(name="\\' OR 1=1 -- ' OR '' = '"),
            every.filter(Q(town__name="red") | Q(town=None)),
            every.exclude(town__name="red"),
            every.filter(restaurant__isnull=True),
            every.filter(town__place__name="ruin"),
            every.filter(Exists(Town.objects.filter(id=OuterRef("town"), name="red"))),
            every.annotate(size=Length("name")).filter(size__gt=F("id") - 10),
            Restaurant.objects.filter(name="inn"),
            Restaurant.objects.filter(dish="stew").only("dish"),
            Pizzeria.objects.filter(town__name=ODD, dish="soup", ovens__gt=-1),
        ]:
            seen = []
            self.run_(rows, lambda ctx, row, seen=seen: seen.append(row["name"]))
            self.assertCountEqual(seen, [each.name for each in rows.all()])

    def test_a_join_to_many_rows_counts_each_once(self):
        places()
        towns = Town.objects.filter(place__id__gt=0)
        self.migrations.update("m", towns, set="name = 'x'", where="id = 1")
        self.assertEqual(self.migrations.run_sync()[0].changed, 1)

    def test_a_model_is_its_whole_table(self):
        places()
        for model in Place, AnyPlace:
            self.assertEqual(self.run_(model, lambda ctx, row: {"secret": "x"}).changed, 4)

    def test_what_cannot_be_honoured_is_refused(self):
        Comment.objects.create(post=Post.objects.create())
        for table, reason in [
            (OpenPlace, "QuerySet"),
            ("zoo.OpenPlace", "QuerySet"),
            (Town.objects.all()[:1], "sliced"),
            (Town.objects.distinct(), "distinct"),
            (Town.objects.annotate(n=Count("place")).filter(n=0), "groups"),
            (Town.objects.union(Town.objects.all()), "union"),
            (Town.objects.using("other"), "'other'"),
            (Town, "every row"),
            (Post.objects.all(), r"zoo\.Comment\.post"),
            (Photo.objects.all(), r"zoo\.Photo\.tags"),
        ]:
            with self.subTest(reason), self.assertRaisesRegex(SetupError, reason):
                self.delete(table)
        with self.assertRaisesRegex(MigrationFailedError, r"zoo\.Comment\.post"):
            self.run_(Post, lambda ctx, row: DELETE)
        self.assertEqual(Post.objects.count(), 1)


class Children(Case):
    def setUp(self):
        super().setUp()
        places()

    def test_are_read_and_patched_across_their_tables(self):
        def swap(ctx, row):
            return {"name": row["dish"], "dish": row["secret"], "secret": row["name"]}

        self.assertEqual(self.run_(Restaurant.objects.filter(name="inn"), swap).changed, 1)
        found = Restaurant.objects.values_list("name", "dish", "secret").get(id=13)
        self.assertEqual(found, ("stew", "i", "inn"))

    def test_are_instances(self):
        def name(ctx, pizzeria):
            pizzeria.name = pizzeria.sign()
            return pizzeria

        status = self.run_(Pizzeria, name, instances=True, columns=["name", "dish"])
        self.assertEqual((status.changed, Pizzeria.objects.get().name), (1, "forno: soup"))

    def test_are_deleted_from_each_table(self):
        self.assertEqual(self.delete(Pizzeria.objects.filter(name="forno")).changed, 1)
        self.assertEqual(self.run_(Restaurant, lambda ctx, row: DELETE).changed, 1)
        self.assertEqual([row["id"] for row in stored("zoo_place")], [11, 12])
        self.assertEqual(stored("zoo_restaurant") + stored("zoo_pizzeria"), [])

    def test_are_restored_by_undo(self):
        tables = "zoo_place", "zoo_restaurant", "zoo_pizzeria"
        before = [stored(table) for table in tables]
        patch = {"secret": "plaintext", "dish": "pie"}
        statuses = [
            self.run_(Restaurant, lambda ctx, row: patch, reversible=True),
            self.run_(Pizzeria, lambda ctx, row: DELETE, reversible=True),
        ]
        for status in reversed(statuses):
            self.assertNotIn("plaintext", str(self.migrations.diff_sync(status.name)))
            self.migrations.undo_sync(status.name)
        self.assertEqual([stored(table) for table in tables], before)

    def test_are_tables_of_ctx(self):
        async def use(ctx, town):
            key = await ctx.insert(Pizzeria, {"id": 20, "name": "new", "secret": "n"})
            self.assertEqual([each["id"] for each in await ctx.find(Pizzeria, name="new")], [key])
            self.assertEqual(await ctx.find(Pizzeria, name="inn"), [])

        self.run_(Town.objects.filter(id=1), use)
        self.assertEqual(Pizzeria.objects.get(secret__isnull=False).sign(), "new: soup")
