"""The variables that `npx convex` reads: the environment, then `.env.local`, then `.env`."""

import os
from collections.abc import Mapping
from typing import Self

from carpool.migrations._model.errors import SetupError, missing_extra


class Variables:
    """The environment's, and behind them those of `files`. They hold keys, so no repr shows any."""

    def __init__(self, files: Mapping[str, Mapping[str, str | None]] | None = None) -> None:
        self._layers = {"": os.environ, **(files or {})}

    @classmethod
    def with_files(cls) -> Self:
        return cls({path: _read(path) for path in (".env.local", ".env") if os.path.isfile(path)})

    def get(self, name: str) -> str:
        # Some tools pass on the quotes of an env file.
        return (self._layers[self._origin(name)].get(name) or "").strip().strip("'\"")

    def source(self, name: str) -> str:
        """How a message names it."""
        return f"{name} of {path}" if (path := self._origin(name)) else name

    def _origin(self, name: str) -> str:
        return next((path for path in self._layers if name in self._layers[path]), "")


def _read(path: str) -> Mapping[str, str | None]:
    try:
        from dotenv import dotenv_values
    except ImportError as error:
        raise missing_extra("convex", f"Reading {path}") from error
    try:
        return dotenv_values(path, interpolate=False, encoding="utf-8-sig")
    except OSError as error:
        reason = error.strerror
    except UnicodeError:
        reason = "it is not UTF-8"
    # Raised out here, so as not to carry an error that holds the file's content.
    raise SetupError(f"cannot read {path}: {reason}.")
