"""A column, as SHOW FULL COLUMNS describes it."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from carpool.migrations.stores._mysql.text import quote
from carpool.migrations.stores._sql.schema import Column

_TYPES = {
    "int": "tinyint smallint mediumint int bigint",
    "text": "char varchar tinytext text mediumtext longtext",
    "binary": (
        "binary varbinary tinyblob blob mediumblob longblob geometry point linestring polygon "
        "multipoint multilinestring multipolygon geometrycollection geomcollection"
    ),
    **{name: name for name in ("decimal", "float", "double", "bit", "enum", "set", "json")},
    **{name: name for name in ("date", "datetime", "timestamp", "time", "year", "vector")},
}
# Any other type, such as MariaDB's UUID and INET6, is read and written as text.
_KINDS = {name: kind for kind, names in _TYPES.items() for name in names.split()}
# In the rest, such as cp932, two characters may become the same one of Unicode.
_LIKE_UNICODE = "utf8mb4", "utf8mb3", "utf8", "latin1", "utf16", "utf16le", "utf32"
_UNBOUNDED = re.compile(r"\w*(text|blob|json|geom|line|poly|multi)")
_MEMBER = re.compile(r"'((?:[^']|'')*)'")


@dataclass(frozen=True, kw_only=True)
class MysqlColumn(Column):
    declared: str  # such as "decimal(5,2) unsigned"
    length: int | None
    scale: int | None  # digits after the point, of a number or of seconds
    members: tuple[str, ...]  # of an ENUM or a SET
    invisible: bool
    auto_increment: bool
    on_update: bool  # ON UPDATE CURRENT_TIMESTAMP

    @property
    def charset(self) -> str:
        return self.collation.partition("_")[0]

    @property
    def recoded(self) -> bool:
        """Whether its text may change on a trip through Unicode."""
        return self.kind == "text" and self.charset not in _LIKE_UNICODE

    @property
    def unsigned(self) -> bool:
        return self.declared.endswith(("unsigned", "unsigned zerofill"))

    @property
    def trims(self) -> bool:
        """Whether it drops trailing spaces."""
        return self.declared.startswith(("char", "enum", "set"))

    @property
    def widest(self) -> float:
        """At least the bytes of its largest value."""
        if _UNBOUNDED.match(self.declared):
            return math.inf
        return 4 * (self.length or 0) + len(self.declared) + 32

    def collated(self, text: str) -> str:
        """SQL for this text as the column compares it. Said of the column, it loses the index."""
        return f"CONVERT({text} USING {self.charset}) COLLATE {self.collation}"


def column_of(table: str, shown: Mapping[str, Any], *, checked_as_json: bool) -> MysqlColumn:
    """MariaDB's JSON is text with a check."""
    declared, extra = _text(shown["Type"]), _text(shown["Extra"] or "").lower()
    parts = re.match(r"(\w+)(?:\((\d+)(?:,(\d+))?\))?", declared)
    assert parts is not None
    kind = _KINDS.get(parts[1], "other")
    length, scale = (None if each is None else int(each) for each in parts.groups()[1:])
    return MysqlColumn(
        shown["Field"],
        f"{table}.{quote(shown['Field'])}",
        not_null=shown["Null"] == "NO",
        generated=bool(re.search(r"\b(virtual|stored) generated", extra)),
        readable="select" in _text(shown["Privileges"]),
        kind="json" if kind == "text" and checked_as_json else kind,
        declared=declared,
        collation=shown["Collation"] or "",
        length=length,
        scale=length if kind in ("datetime", "timestamp", "time") else scale,
        members=tuple(each.replace("''", "'") for each in _MEMBER.findall(declared)),
        invisible="invisible" in extra,
        auto_increment="auto_increment" in extra,
        on_update="on update" in extra,
    )


def _text(value: str | bytes) -> str:
    """Some versions of MySQL send these as binary."""
    return value.decode() if isinstance(value, bytes) else value
