"""The migrated table as a model. Shards import it, since a mapped class cannot be sent."""

from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column


class _Base(DeclarativeBase):
    pass


class Item(_Base):
    __tablename__ = "items"

    id: Mapped[int] = mapped_column(primary_key=True)
    n: Mapped[int]
    album: Mapped[int]
    bad: Mapped[int]
    grp: Mapped[int]
    mark: Mapped[int]
    year: Mapped[int]
