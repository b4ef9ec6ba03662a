"""The settings under which a SQL server can lose writes that it has acknowledged."""

from __future__ import annotations

from typing import Any

_LOSES = "can lose acknowledged results"
_CORRUPTS = "can corrupt the database"


def _sentence(server: str, setting: str, value: object, harm: str, mend: str) -> str:
    return f"{server} has {setting} = {value}, so {harm}: set it to {mend}."


def of_postgresql(cursor: Any) -> list[str]:
    harms = {
        "fsync": f"a power cut {_LOSES}",
        "full_page_writes": f"a power cut {_CORRUPTS}",
        "synchronous_commit": f"a crash {_LOSES}",
    }
    cursor.execute("SELECT " + ", ".join(f"current_setting('{name}')" for name in harms))
    return [
        _sentence("PostgreSQL", name, value, harms[name], "on")
        for name, value in zip(harms, cursor.fetchall()[0], strict=True)
        if value == "off"
    ]


def of_mysql(cursor: Any) -> list[str]:
    cursor.execute(
        "SHOW GLOBAL VARIABLES WHERE Variable_name IN ('innodb_flush_log_at_trx_commit', "
        "'innodb_flush_method', 'innodb_doublewrite', 'log_bin', 'sync_binlog', 'version')"
    )
    values = dict(cursor.fetchall())
    flushing = values["innodb_flush_log_at_trx_commit"]
    risks = []
    if flushing in ("0", "2"):
        event = "a crash" if flushing == "0" else "a power cut"
        risks.append(("innodb_flush_log_at_trx_commit", f"{event} {_LOSES}", "1"))
    # Recovery undoes a commit that the binary log lacks. MariaDB's 3 syncs the commit itself.
    if values["log_bin"] == "ON" and values["sync_binlog"] != "1" and flushing != "3":
        risks.append(("sync_binlog", f"a power cut {_LOSES}", "1"))
    if values.get("innodb_flush_method") in ("nosync", "littlesync"):
        risks.append(("innodb_flush_method", f"a power cut {_LOSES}", "O_DIRECT"))
    if values.get("innodb_doublewrite") in ("OFF", "DETECT_ONLY"):
        risks.append(("innodb_doublewrite", f"a power cut {_CORRUPTS}", "ON"))
    server = "MariaDB" if "MariaDB" in values["version"] else "MySQL"
    return [_sentence(server, name, values[name], harm, mend) for name, harm, mend in risks]


def of_sqlite(cursor: Any) -> list[str]:
    """Name a low ``synchronous``, which only a ready engine or a user's listener can set."""
    ((level,),) = cursor.execute("PRAGMA synchronous").fetchall()
    if level >= 2:
        return []
    value = "NORMAL" if level else "OFF"
    return [_sentence("SQLite", "PRAGMA synchronous", value, f"a power cut {_LOSES}", "FULL")]
