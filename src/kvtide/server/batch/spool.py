"""A batch's lines and rows in a temporary SQLite file, which finds and sorts them in bounded memory."""

import sqlite3
from collections.abc import Iterator

from kvtide.server.batch.lines import Line

_TABLES = """
    PRAGMA journal_mode = OFF;
    CREATE TABLE lines (number INTEGER PRIMARY KEY, id TEXT, custom_id TEXT UNIQUE, text BLOB);
    CREATE INDEX lines_by_id ON lines (id);
    CREATE TABLE prefixes (number INTEGER PRIMARY KEY, keys BLOB);
    CREATE TABLE rows (number INTEGER PRIMARY KEY, text BLOB);
"""


class Spool:
    def __init__(self) -> None:
        self._database = sqlite3.connect("", isolation_level=None)  # without a name, not even a crash leaves it behind
        self._database.executescript(_TABLES)
        self._run = self._database.execute

    def add_line(self, line: Line) -> None:
        self._run("INSERT INTO lines VALUES (?, ?, ?, ?)", line)

    def number_of_id(self, row_id: str) -> int | None:
        return self._first("SELECT min(number) FROM lines WHERE id = ? AND custom_id NOT NULL", row_id)

    def number_of_custom_id(self, custom_id: str | None) -> int | None:
        return self._first("SELECT min(number) FROM lines WHERE custom_id = ?", custom_id)

    def set_prefix(self, number: int, keys: bytes) -> None:
        self._run("INSERT INTO prefixes VALUES (?, ?)", (number, keys))

    def set_row(self, number: int, text: bytes) -> None:
        self._run("INSERT OR REPLACE INTO rows VALUES (?, ?)", (number, text))

    @property
    def num_lines(self) -> int:
        return self._first("SELECT count(*) FROM lines") or 0

    @property
    def num_rows(self) -> int:
        return self._first("SELECT count(*) FROM rows") or 0

    def unanswered(self) -> Iterator[Line]:
        return map(Line._make, self._run("SELECT * FROM lines WHERE number NOT IN (SELECT number FROM rows)"))

    def by_prefix(self) -> Iterator[Line]:
        """Sorting by chains of keys walks the tree of prefixes depth first, so each is needed for just one stretch."""
        for (number,) in self._run("SELECT number FROM prefixes ORDER BY keys, number"):
            yield Line._make(self._run("SELECT * FROM lines WHERE number = ?", (number,)).fetchone())

    def rows(self) -> Iterator[bytes]:
        return (text for (text,) in self._run("SELECT text FROM rows ORDER BY number"))

    def close(self) -> None:
        self._database.close()

    def _first(self, query: str, *values: object) -> int | None:
        found: int | None = self._run(query, values).fetchone()[0]
        return found
