"""Where a search's database is, and where its trials' folders are."""

import os
import re
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sqlalchemy import URL, make_url
from sqlalchemy.exc import ArgumentError

from trainbridge.errors import TrainBridgeError

_IN_MEMORY = "sqlite://", "sqlite:///", "sqlite:///:memory:"


@dataclass(frozen=True)
class Location:
    url: str | None
    folder: Path
    is_shared: bool = False  # Whether other databases' searches have their folders in there too.

    def without_password(self, text: str) -> str:
        """A password may hold spaces and slashes, or be in a query under any name or quoting."""
        url = self.url or ""
        password = re.match(r"[^/]*://[^/:]*(:[^@]+@)", url)
        query = url[password.end() if password else 0 :].partition("?")[2]
        text = text.replace(f"?{query}", "?***") if query else text
        return text.replace(password[1], ":***@") if password else text


def locate(storage: Any) -> Location:
    if storage is None or storage in _IN_MEMORY:
        return Location(None, Path(tempfile.mkdtemp(prefix="trainbridge-search-")))
    text = os.fspath(storage)
    if "://" in text and not text.startswith("sqlite:///"):
        _require_readable(text)
        return Location(text, Path("trainbridge-trials").resolve(), is_shared=True)
    is_url = text.startswith("sqlite:///")
    url = make_url(text) if is_url else URL.create("sqlite", database=text)
    path = Path(url.database or "").expanduser().resolve()
    if is_url or path.suffix in (".db", ".sqlite", ".sqlite3"):
        file, folder = path, path.with_name(f"{path.stem}-trials")
    else:
        file, folder = path / "study.db", path
    url = url.set(database=str(file))
    # SQLAlchemy 2.0 does not quote the name, and Optuna takes braces for a template's.
    if make_url(text := url.render_as_string()).database != str(file) or {"{", "}"} & {*text}:
        url = url.set(database=file.as_uri()).update_query_dict({"uri": "true"})
    return Location(url.render_as_string(), folder)


def _require_readable(url: str) -> None:
    """In a misread URL a part of the password passes for the host, which errors then repeat."""
    try:
        parsed = make_url(url)
        if parsed.password is None or "@" not in f"{parsed.host}{parsed.database}":
            return
    except (ArgumentError, ValueError):
        pass
    raise TrainBridgeError(
        "The storage's URL cannot be read. Write it as dialect://user:password@host/database, "
        "with %40 for an @ in the password."
    )
