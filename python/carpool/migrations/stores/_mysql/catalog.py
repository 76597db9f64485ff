"""What the server says of a table: its name, columns and indexes, and what its writes set off."""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence, Set
from operator import itemgetter
from typing import NamedTuple

from carpool.migrations._model.errors import resolve
from carpool.migrations.stores._mysql.columns import MysqlColumn, column_of
from carpool.migrations.stores._mysql.session import Session
from carpool.migrations.stores._mysql.text import quote
from carpool.migrations.stores._protocol import Verb
from carpool.migrations.stores._sql.schema import Reference
from carpool.migrations.stores._sql.words import Name

_TABLES = """
SELECT t.table_schema, t.table_name, t.engine, e.transactions
FROM information_schema.tables AS t LEFT JOIN information_schema.engines AS e USING (engine)
WHERE t.table_schema = {}"""
_CASCADES = """
SELECT unique_constraint_schema, referenced_table_name, update_rule IN ('CASCADE', 'SET NULL')
FROM information_schema.referential_constraints
WHERE (update_rule IN ('CASCADE', 'SET NULL') OR delete_rule IN ('CASCADE', 'SET NULL'))
  AND constraint_schema = {} AND {} = {}"""
_REFERENCES = """
SELECT k.table_schema, k.table_name, k.constraint_name, r.delete_rule, r.update_rule,
  k.column_name, k.referenced_column_name
FROM information_schema.referential_constraints AS r
JOIN information_schema.key_column_usage AS k ON k.constraint_schema = r.constraint_schema
  AND k.table_name = r.table_name AND k.constraint_name = r.constraint_name
WHERE k.referenced_table_schema = {0} AND k.referenced_table_name = {1}
  AND r.unique_constraint_schema = {0} AND r.referenced_table_name = {1}{2}
ORDER BY 1, 2, 3, k.ordinal_position"""
_VIEWS = "SELECT table_name, view_definition FROM information_schema.views WHERE table_schema = "
_FUNCTIONS = """
SELECT routine_name, routine_definition FROM information_schema.routines WHERE routine_schema = """
_NAME = r"`(?:[^`]|``)+`|\"(?:[^\"]|\"\")+\""
_JSON_CHECK = re.compile(rf"CHECK \(json_valid\(({_NAME})\)\)")
_GRANT = re.compile(rf"GRANT (.+?) ON (\*|{_NAME})\.(\*|{_NAME}) TO ")


class Place(NamedTuple):
    """Where a table is, and what keeps it."""

    database: str
    name: str
    engine: str | None  # None for a view
    transactional: bool

    @property
    def sql(self) -> str:
        return f"{quote(self.database)}.{quote(self.name)}"

    def lacks_transactions(self) -> str:
        return (
            f"table {self.name!r}, whose engine {self.engine} has no transactions, so a batch "
            "could not be rolled back. Change it first: ALTER TABLE ... ENGINE=InnoDB."
        )


class Index(NamedTuple):
    columns: list[tuple[str, bool]]  # and whether each is descending
    unique: bool
    flaw: str  # why it cannot be walked, if it cannot


class Cascades(NamedTuple):
    """How foreign keys carry writes to and from a table."""

    has_side_effects: (
        bool  # a write to it can change others, or one in another database can change it
    )
    inward: bool  # a write to another can change it
    inward_updates: bool  # and that write can be an UPDATE
    deletes_return: bool  # deleting one of its rows can change more of them
    updates_return: bool


def _places(session: Session, database: str, name: str | None = None) -> list[Place]:
    string = session.syntax.string
    named = "" if name is None else f" AND t.table_name = {string(name)}"
    rows = session.rows(_TABLES.format(string(database)) + named)
    return [Place(a, b, engine, engine is None or has == "YES") for a, b, engine, has in rows]


def find_place(session: Session, database: str, name: str) -> Place | None:
    """The table that the server would take this name for."""
    # The catalog's own text holds nothing beyond the Basic Multilingual Plane, nor may a name.
    if max(map(ord, database + name), default=0) > 0xFFFF:
        return None
    found = _places(session, database, name)
    exact = [place for place in found if (place.database, place.name) == (database, name)]
    folds = found and not exact and session.rows("SELECT @@lower_case_table_names")[0][0]
    return next(iter(found if folds else exact), None)


def named_place(session: Session, name: str, home: str) -> Place | None:
    """`table`, which is in `home`, or `database.table`. A name with a dot in it comes first."""
    database, dot, bare = name.partition(".")
    return find_place(session, home, name) or (find_place(session, database, bare) if dot else None)


def resolve_place(session: Session, name: str) -> Place:
    """The table that the user calls this, in whatever case."""
    if place := named_place(session, name, session.database):
        return place
    database, dot, _ = name.partition(".")
    known = {each.name: each for each in _places(session, session.database)}
    if dot and database.isascii():
        known |= {f"{each.database}.{each.name}": each for each in _places(session, database)}
    return known[resolve("table", name, known)]


def written_places(session: Session, sql: str, home: str) -> Iterator[Place]:
    """The tables that some SQL is seen to write to."""
    for database, name in dict.fromkeys(session.syntax.written_tables(sql)):
        if place := find_place(session, database or home, name):
            yield place


def existing(session: Session, database: str, names: Sequence[str]) -> list[str]:
    string = session.syntax.string
    rows = session.rows(
        f"SELECT table_name FROM information_schema.tables WHERE table_schema = {string(database)} "
        f"AND table_name IN ({', '.join(map(string, names))})"
    )
    return [name for (name,) in rows]


def has_database(session: Session, name: str) -> bool:
    sql = "SELECT 1 FROM information_schema.schemata WHERE schema_name = "
    return bool(session.rows(sql + session.syntax.string(name)))


def definition(session: Session, place: Place) -> str:
    """Text that changes when the table's columns, indexes or engine do."""
    if place.engine is None:  # The text of a view takes a privilege of its own.
        return str(session.rows(f"SHOW FULL COLUMNS FROM {place.sql}"))
    text = session.rows(f"SHOW CREATE TABLE {place.sql}")[0][1]
    return re.sub(r"(?m)^(\) ENGINE=\w+) AUTO_INCREMENT=\d+", r"\1", text)


def default_of(session: Session, text: str, column: str) -> str | None:
    """SQL for a column's DEFAULT, in a table with this `definition`."""
    names = quote(column), '"' + column.replace('"', '""') + '"'
    line = next((each for each in text.split("\n") if each.lstrip().startswith(names)), "")
    tokens = [*session.syntax.token.finditer(line + " ,")]
    words, depth = [token[0] for token in tokens], 0
    if "DEFAULT" not in words:
        return None
    start = words.index("DEFAULT") + 1
    for token in tokens[start:]:
        depth += (token[0] == "(") - (token[0] == ")")
        if not depth and line[token.end() : token.end() + 1] in ("", " ", ","):
            return line[tokens[start].start() : token.end()]
    return None


def triggers(session: Session, table: Place | Name, verb: Verb | None = None) -> list[str]:
    """The bodies of those that this user may see."""
    database, name = map(session.syntax.string, table[:2])
    rows = session.rows(
        "SELECT event_manipulation, action_statement FROM information_schema.triggers "
        f"WHERE event_object_schema = {database} AND event_object_table = {name}"
    )
    return sorted(body or "" for event, body in rows if verb in (None, event))


def references(session: Session, table: Name, *, anywhere: bool = False) -> list[Reference]:
    """Without `anywhere`, only those in the table's own database, which is far quicker."""
    database, name = map(session.syntax.string, table)
    nearby = f" AND r.constraint_schema = {database} AND k.table_schema = {database}"
    rows, found = session.rows(_REFERENCES.format(database, name, "" if anywhere else nearby)), []
    for (schema, child, _, *rules), group in itertools.groupby(rows, itemgetter(0, 1, 2, 3, 4)):
        columns, targets = zip(*(row[5:] for row in group), strict=True)
        sql = f"{quote(schema)}.{quote(child)}"
        found.append(Reference(Name(schema, child), sql, columns, targets, *rules))
    return found


def bodies(session: Session, views: Set[Name], functions: Set[Name]) -> Iterator[str]:
    """Those that this user may see."""
    string = session.syntax.string
    for names, query in (views, _VIEWS), (functions, _FUNCTIONS):
        for database in {each.schema for each in names}:
            wanted = {each.name.casefold() for each in names if each.schema == database}
            found = session.rows(query + string(database or session.database))
            yield from (body for name, body in found if body and name.casefold() in wanted)


def sees_triggers(session: Session, place: Place) -> bool:
    """Whether the user is sure to have the TRIGGER privilege, without which they are hidden."""
    grants = [grant for (grant,) in session.rows("SHOW GRANTS")]
    return not any(grant.startswith("REVOKE") for grant in grants) and any(
        re.search(r"\b(ALL PRIVILEGES|TRIGGER)\b", match[1])
        and (match[2] == "*" or match[2][1:-1].replace("\\_", "_") == place.database)
        and (match[3] == "*" or match[3][1:-1] == place.name)
        for match in filter(None, map(_GRANT.match, grants))
    )


def columns(session: Session, place: Place, text: str) -> tuple[list[MysqlColumn], bool]:
    """The columns of a table with this `definition`, and whether the user may update any."""
    checked = _JSON_CHECK.findall(text) if session.is_mariadb else []
    json = {name[1:-1].replace(name[0] * 2, name[0]) for name in checked}
    shown = session.records(f"SHOW FULL COLUMNS FROM {place.sql}")
    described = [
        column_of(place.sql, each, checked_as_json=each["Field"] in json) for each in shown
    ]
    return described, any("update" in str(each["Privileges"]) for each in shown)


def indexes(
    session: Session, place: Place, described: Mapping[str, MysqlColumn]
) -> dict[str, Index]:
    """In the server's order, in which the one that holds the rows comes first."""
    found = {}
    shown = session.records(f"SHOW INDEX FROM {place.sql}")
    for name, group in itertools.groupby(shown, itemgetter("Key_name")):
        first, *_ = parts = list(group)
        flaws = {
            f"it is a {first['Index_type']} index": first["Index_type"] not in ("BTREE", "LSMTREE"),
            "it is on an expression": any(part["Column_name"] is None for part in parts),
            "it holds only a prefix of a column": any(part["Sub_part"] for part in parts),
            "it is on a SET of 64 members, which the server sorts in two ways": any(
                each.kind == "set" and len(each.members) == 64
                for each in filter(None, (described.get(part["Column_name"]) for part in parts))
            ),
            "it is invisible": first.get("Visible") == "NO",
            "it is ignored": first.get("Ignored") == "YES",
        }
        found[name] = Index(
            [(part["Column_name"], part["Collation"] == "D") for part in parts],
            not int(first["Non_unique"]),
            next((flaw for flaw, has in flaws.items() if has), ""),
        )
    return found


def cascades(session: Session, place: Place) -> Cascades:
    def keys(column: str, database: str, name: str) -> list[tuple[str, str, int]]:
        string = session.syntax.string
        return session.rows(_CASCADES.format(string(database), column, string(name)))

    own = place.database, place.name
    parents = keys("table_name", *own)
    ancestors, pending = set[tuple[str, str]](), list(parents)
    updates_return = False
    while pending:
        database, name, _ = pending.pop()
        if (database, name) not in ancestors:
            ancestors.add((database, name))
            if (database, name) != own:
                pending += (above := keys("table_name", database, name))
                updates_return |= any(key[:2] == own and key[2] for key in above)
    return Cascades(
        # The keys that point at a table are sought only in its own database, which is far quicker.
        has_side_effects=bool(keys("referenced_table_name", *own))
        or any(database != place.database for database, _ in ancestors),
        inward=bool(parents),
        inward_updates=any(on_update for _, _, on_update in parents),
        deletes_return=own in ancestors,
        updates_return=updates_return,
    )
