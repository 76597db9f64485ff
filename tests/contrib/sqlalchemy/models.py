"""One of each thing that a table's name does not tell."""

import datetime
import enum
import os
import uuid
from decimal import Decimal

import sqlalchemy as sa
from sqlalchemy import orm
from sqlalchemy.orm import Mapped, mapped_column


class Encrypted(sa.TypeDecorator):
    """Salted, so that no two ciphertexts are alike."""

    impl, cache_ok = sa.String(200), True

    def process_bind_param(self, value, dialect):
        return value and f"{os.urandom(4).hex()}:{value.encode().hex()}"

    def process_result_value(self, value, dialect):
        return value and bytes.fromhex(value.partition(":")[2]).decode()


class Tags(sa.TypeDecorator):
    impl, cache_ok = sa.JSON(none_as_null=True), True

    def process_bind_param(self, value, dialect):
        return value and sorted(value)

    def process_result_value(self, value, dialect):
        return value and set(value)


class Mood(enum.StrEnum):
    GLAD = "glad"
    SAD = "sad"


class Base(orm.DeclarativeBase):
    type_annotation_map = {str: sa.String(100)}  # noqa: RUF012


class Team(Base):
    __tablename__ = "teams"
    id: Mapped[int] = mapped_column(primary_key=True)
    name: Mapped[str]
    members: Mapped[list["Employee"]] = orm.relationship(back_populates="team")


class Employee(Base):
    __tablename__ = "employees"
    id: Mapped[int] = mapped_column(primary_key=True)
    kind: Mapped[str]
    name: Mapped[str] = mapped_column("full_name")
    secret: Mapped[str | None] = mapped_column(Encrypted)
    team_id: Mapped[int | None] = mapped_column(sa.ForeignKey("teams.id"))
    team: Mapped[Team | None] = orm.relationship(back_populates="members", lazy="joined")
    __mapper_args__ = {"polymorphic_on": "kind", "polymorphic_identity": "employee"}  # noqa: RUF012


class Manager(Employee):
    __mapper_args__ = {"polymorphic_identity": "manager"}  # noqa: RUF012


class Director(Manager):
    __mapper_args__ = {"polymorphic_identity": "director"}  # noqa: RUF012


class Engineer(Employee):
    __tablename__ = "engineers"
    id: Mapped[int] = mapped_column(sa.ForeignKey("employees.id"), primary_key=True)
    language: Mapped[str | None] = mapped_column(default="Python")
    __mapper_args__ = {"polymorphic_identity": "engineer"}  # noqa: RUF012


class Intern(Engineer):
    __mapper_args__ = {"polymorphic_identity": "intern"}  # noqa: RUF012


class Thing(Base):
    __tablename__ = "things"
    __table_args__ = (sa.Index("by_mood", "mood", "moment"),)
    id: Mapped[uuid.UUID] = mapped_column(primary_key=True, default=uuid.uuid4)
    code: Mapped[str | None] = mapped_column(unique=True)
    made: Mapped[datetime.datetime] = mapped_column(default=sa.func.now())
    secret: Mapped[str | None] = mapped_column(Encrypted)
    mood: Mapped[Mood | None]
    moment: Mapped[datetime.datetime | None]
    day: Mapped[datetime.date | None]
    time: Mapped[datetime.time | None]
    span: Mapped[datetime.timedelta | None]
    price: Mapped[Decimal | None] = mapped_column(sa.Numeric(8, 2))
    ratio: Mapped[float | None]
    flag: Mapped[bool | None]
    data: Mapped[bytes | None]
    other: Mapped[uuid.UUID | None]
    document: Mapped[dict | None] = mapped_column(sa.JSON)
    tags: Mapped[set | None] = mapped_column(Tags)
    pickled: Mapped[tuple | None] = mapped_column(sa.PickleType)


class Post(Base):
    __tablename__ = "posts"
    id: Mapped[int] = mapped_column(primary_key=True)
    comments: Mapped[list["Comment"]] = orm.relationship(
        primaryjoin="Post.id == foreign(Comment.post_id)", cascade="all, delete"
    )


class Comment(Base):
    __tablename__ = "comments"
    id: Mapped[int] = mapped_column(primary_key=True)
    post_id: Mapped[int]


VALUES = {
    "secret": "s3cret",
    "mood": Mood.SAD,
    "moment": datetime.datetime(2024, 2, 29, 1, 2, 3),
    "day": datetime.date(2024, 2, 29),
    "time": datetime.time(1, 2, 3),
    "span": datetime.timedelta(days=2, seconds=3),
    "price": Decimal("12.50"),
    "ratio": 0.5,
    "flag": True,
    "data": b"\0\xff",
    "other": uuid.UUID(int=7),
    "document": {"a": [1, None]},
    "tags": {"x", "y"},
    "pickled": (1, 2),
}
