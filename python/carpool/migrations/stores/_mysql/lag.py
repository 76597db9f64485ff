"""Where a primary's binary log stands, and where a replica stands in it.

A log is named "KIND NAME". Transactions' ids take no privilege and hold through a chain of
replicas, so places in files serve only where there are none.
"""

import math
import re
from typing import Any

import pymysql

from carpool.migrations._model.errors import SetupError
from carpool.migrations.stores._lag import Primary, Replica
from carpool.migrations.stores._mysql import errors
from carpool.migrations.stores._mysql.session import Session


def as_primary(session: Session, shown: object) -> Primary:
    if session.is_mariadb:
        ((domain, ids),) = session.rows("SELECT @@gtid_domain_id, @@gtid_binlog_pos")
        return Primary((), f"domain {domain}", _last_in_domain(ids, str(domain)))
    sql = "SELECT @@server_uuid, @@gtid_mode, @@GLOBAL.gtid_executed"
    ((server, mode, ids),) = session.rows(sql)
    if mode == "ON":
        return Primary((), f"server {server}", _last_of_server(ids, server))
    command = "SHOW BINARY LOG STATUS" if session.version >= (8, 2) else "SHOW MASTER STATUS"
    status = _status(session, command, "REPLICATION CLIENT", shown)
    written = max((_in_files(each["File"], each["Position"]) for each in status), default=0)
    return Primary((), f"files {server}", written)


def as_replica(session: Session, shown: object, log: str) -> Replica:
    sql, field, grant = (
        ("SHOW ALL REPLICAS STATUS", "Seconds_Behind_Master", "REPLICA MONITOR")
        if session.is_mariadb
        else ("SHOW REPLICA STATUS", "Seconds_Behind_Source", "REPLICATION CLIENT")
    )
    if not (sources := _status(session, sql, grant, shown)):
        raise SetupError(f"{shown} is not a replica, so max_lag cannot watch it")
    reported = max(math.inf if each[field] is None else float(each[field]) for each in sources)
    if reported == math.inf:
        return Replica(str(shown), reported)
    kind, _, name = log.partition(" ")
    direct = [each for each in sources if each.get("Source_UUID") == name]
    if kind == "domain" and session.is_mariadb:
        applied = _last_in_domain(session.rows("SELECT @@gtid_slave_pos")[0][0], name)
    elif kind == "server" and not session.is_mariadb:
        applied = _last_of_server(sources[0]["Executed_Gtid_Set"], name)
    elif direct:
        applied = _in_files(direct[0]["Relay_Source_Log_File"], direct[0]["Exec_Source_Log_Pos"])
    else:
        raise SetupError(
            f"{shown} does not follow this database directly, so max_lag cannot tell whether it "
            "is current. Name the replicas that do, or set gtid_mode=ON."
        )
    # One that reports no lag has applied all that it has received.
    return Replica(str(shown), reported, None if reported else applied, applied)


def _status(session: Session, sql: str, grant: str, shown: object) -> list[dict[str, Any]]:
    try:
        return session.records(sql)
    except pymysql.Error as error:
        if errors.number_of(error) not in errors.DENIED:
            raise
        raise SetupError(
            f"max_lag cannot see where {shown} stands. GRANT {grant} ON *.* to its user."
        ) from None


def _last_in_domain(ids: str, domain: str) -> int:
    """From MariaDB's domain-server-number,..."""
    return max(map(int, re.findall(rf"(?<![\d-]){domain}-\d+-(\d+)", ids)), default=0)


def _last_of_server(ids: str, server: str) -> int:
    """From MySQL's server:1-5:7,..."""
    numbers = re.search(rf"{server}(?::(?:\d+-)?(\d+))+", ids)
    return int(numbers[1]) if numbers else 0


def _in_files(file: str, offset: int) -> int:
    return int(file.rpartition(".")[2] or 0) << 48 | offset
