"""Search the results of library.yaml. They are copied into an SQLite file beside them whenever they have changed.

python search.py library.jsonl sports car        photos with these words in their tags or their text
python search.py library.jsonl --faces 2         those with at least two faces
python search.py library.jsonl --like cat.jpg    those that look most like this one of the library
"""

import argparse
import json
import os
import sqlite3
import sys
from pathlib import Path

import numpy as np

LEAST_TAG_SCORE = 0.1
TABLES = """
    BEGIN;
    DROP TABLE IF EXISTS source;
    DROP TABLE IF EXISTS photos;
    DROP TABLE IF EXISTS words;
    CREATE TABLE source (version TEXT);
    CREATE TABLE photos (path BLOB, faces INTEGER, vector BLOB);
    CREATE VIRTUAL TABLE words USING fts5(tags, text, tokenize = porter);
"""


def opened(results: Path) -> sqlite3.Connection:
    """Open the database, and first bring it up to date if the results have changed."""
    status = results.stat()
    version = f"{status.st_size} {status.st_mtime_ns}"
    database = sqlite3.connect(f"{results}.db")
    database.execute("CREATE TABLE IF NOT EXISTS source (version TEXT)")
    if database.execute("SELECT version FROM source").fetchall() != [(version,)]:
        with database, results.open() as lines:
            database.executescript(TABLES)
            for line in (json.loads(line) for line in lines if line.endswith("\n")):
                if "outputs" in line:
                    add(database, line["input"], line["outputs"])
            database.execute("INSERT INTO source VALUES (?)", [version])
    return database


def add(database: sqlite3.Connection, path: str, found: dict) -> None:
    vector = np.array(found["vector"], np.float32).tobytes()
    row = database.execute("INSERT INTO photos VALUES (?, ?, ?)", (os.fsencode(path), len(found["faces"]), vector))
    tags = ", ".join(tag["label"] for tag in found["tags"] if tag["score"] >= LEAST_TAG_SCORE)
    text = "\n".join(line["text"] for line in found["lines"])
    database.execute("INSERT INTO words (rowid, tags, text) VALUES (?, ?, ?)", (row.lastrowid, tags, text))


def search(database: sqlite3.Connection, words: list[str], faces: int, like: str | None, most: int) -> list[str]:
    query = "SELECT path FROM photos JOIN words ON words.rowid = photos.rowid WHERE faces >= :faces"
    order = "path"
    if words:
        query, order = f"{query} AND words MATCH :words", "rank"
    if like:
        row = database.execute("SELECT vector FROM photos WHERE path = ?", [os.fsencode(like)]).fetchone()
        if row is None:
            sys.exit(f"{like} is not in the library; name it as a search prints it")
        wanted = np.frombuffer(row[0], np.float32)
        database.create_function("likeness", 1, lambda vector: float(np.frombuffer(vector, np.float32) @ wanted))
        order = "likeness(vector) DESC"
    # In quotes, a word is only text to the full-text index, and never one of its operators.
    quoted = " ".join('"' + word.replace('"', '""') + '"' for word in words)
    values = {"faces": faces, "words": quoted, "most": most}
    rows = database.execute(f"{query} GROUP BY path ORDER BY {order} LIMIT :most", values)
    return [os.fsdecode(path) for (path,) in rows]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("results", type=Path)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--faces", type=int, default=0, metavar="N")
    parser.add_argument("--like", metavar="PHOTO")
    parser.add_argument("--most", type=int, default=20, metavar="N")
    given = parser.parse_intermixed_args()
    if not given.results.is_file():
        sys.exit(f"there is no file {given.results}; library.yaml says how to make it")
    for path in search(opened(given.results), given.words, given.faces, given.like, given.most):
        sys.stdout.buffer.write(os.fsencode(path) + b"\n")


if __name__ == "__main__":
    main()
