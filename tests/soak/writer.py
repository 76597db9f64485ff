"""The application: it keeps writing to the rows around the one that is being migrated."""

import collections
import contextlib
import random
import sqlite3
import threading
import time

import psycopg
import pymongo.errors
import pymysql

from tests.soak.stores import LIVE_STEP

DRIVER_ERRORS = sqlite3.Error, psycopg.Error, pymongo.errors.PyMongoError, pymysql.Error


class Writer:
    """`sent` counts the writes to each (table, key), and `acknowledged` those known to be kept."""

    def __init__(self, store, db, scenario, crew, seed):
        self._store, self._db, self._rows, self._crew = store, db, scenario.rows, crew
        self._tables = ["items", "twins"] if scenario.kind == "rows" else ["items"]
        self._is_contested, self._random = scenario.is_contested, random.Random(seed)
        self.sent, self.acknowledged = collections.Counter(), collections.Counter()

    @contextlib.contextmanager
    def writing(self):
        over = threading.Event()
        thread = threading.Thread(target=self._write_until, args=(over,))
        thread.start()
        try:
            yield
        finally:
            over.set()
            thread.join()

    def _write_until(self, over):
        while not over.wait(0.02):
            with contextlib.suppress(*DRIVER_ERRORS), self._store.live_writes(self._db) as write:
                while not over.wait(self._rest()):
                    key = (self._crew.at_work.value + self._random.randint(-4, 4)) % self._rows + 1
                    row = self._random.choice(self._tables), key
                    self.sent[row] += 1
                    self.acknowledged[row] += write(*row, LIVE_STEP * self._is_contested(key))

    def _rest(self):
        """Longer while no batch moves, as during the wait for a lease."""
        moving = time.monotonic() - self._crew.last_batch_at < 0.1
        return self._random.uniform(0, 0.02 if moving else 0.1)
