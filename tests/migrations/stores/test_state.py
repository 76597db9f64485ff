"""What every store does with carpool's own records, whatever their tables are."""

from carpool.migrations._model.state import STATE_FIELDS, STATE_KEYS
from carpool.migrations.stores._protocol import Mode
from carpool.migrations.stores._registry import Address


async def test_bytes_come_back_whole_and_a_range_matches_its_numbers(db, monkeypatch):
    monkeypatch.setitem(STATE_FIELDS, "pages", {"name": str, "number": int, "content": bytes})
    monkeypatch.setitem(STATE_KEYS, "pages", ("name", "number"))
    db.items(1)
    store = Address.of(db.url).store()
    await store.create_state()
    contents = [b"", bytes(range(256)) * 4096, b"\0'\\", None]
    await store.begin(Mode.LOCKING, None)
    for name in "ab":
        pages = [{"name": name, "number": n, "content": each} for n, each in enumerate(contents)]
        await store.add("pages", *pages)
    await store.commit()
    loaded = await store.load("pages", name="b", number=range(9))
    assert sorted(loaded, key=lambda page: page["number"]) == pages
    await store.begin(Mode.LOCKING, None)
    await store.remove("pages", name="a", number=range(1, 3))
    await store.commit()
    assert {each["number"] for each in await store.load("pages", name="a")} == {0, 3}
    assert [await store.count("pages", number=span) for span in (range(2), range(0))] == [3, 0]
    await store.close()
