"""How far a replica is behind, which only the replica knows."""

import math

import pymysql

from carpool.migrations._model.errors import SetupError
from carpool.migrations.stores._mysql import errors
from carpool.migrations.stores._mysql.session import Session


def lag_of(replica: Session, shown: object) -> float:
    """The most seconds behind any of its sources. Infinite if it has stopped following one."""
    sql, field, grant = (
        ("SHOW ALL REPLICAS STATUS", "Seconds_Behind_Master", "REPLICA MONITOR")
        if replica.is_mariadb
        else ("SHOW REPLICA STATUS", "Seconds_Behind_Source", "REPLICATION CLIENT")
    )
    try:
        sources = replica.records(sql)
    except pymysql.Error as error:
        if errors.number_of(error) not in errors.DENIED:
            raise
        raise SetupError(
            f"max_lag cannot see the lag of {shown}. GRANT {grant} ON *.* to its user."
        ) from None
    if not sources:
        raise SetupError(f"{shown} is not a replica, so max_lag cannot watch it")
    return max(math.inf if each[field] is None else float(each[field]) for each in sources)
