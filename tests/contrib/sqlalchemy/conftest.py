import pytest
import sqlalchemy as sa
from sqlalchemy import orm

from carpool.migrations import Migrations
from tests.contrib.sqlalchemy import models
from tests.migrations.conftest import *  # noqa: F403 - the fixtures of the servers
from tests.migrations.helpers import unhurried


def engine_of(db, **options):
    url = db.url.replace("postgresql:", "postgresql+psycopg:").replace("mysql:", "mysql+pymysql:")
    return sa.create_engine(url, poolclass=sa.NullPool, **options)


class App:
    def __init__(self, db):
        self.db, self.engine = db, engine_of(db)
        models.Base.metadata.create_all(self.engine)
        self.session = orm.sessionmaker(self.engine, expire_on_commit=False)
        self.migrations: Migrations = unhurried(self.engine)

    def add(self, *objects):
        with self.session.begin() as session:
            session.add_all(objects)

    def all(self, query):
        with self.session() as session:
            return session.scalars(query).all()

    def names(self):
        return sorted(self.all(sa.select(models.Employee.name)))

    def staff(self):
        red, blue = models.Team(id=1, name="red"), models.Team(id=2, name="it's \\ 100% :blue")
        self.add(
            models.Employee(id=11, name="employee"),
            models.Manager(id=12, name="manager", team=red, secret="m"),
            models.Director(id=13, name="director", team=blue),
            models.Engineer(id=14, name="engineer", team=red, secret="e", language="Rust"),
            models.Intern(id=15, name="intern", team=blue),
        )


@pytest.fixture(params=["sqlite", "postgres", "mysql"])
def app(request):
    return App(request.getfixturevalue(request.param))


@pytest.fixture
def small_app(sqlite):
    return App(sqlite)
