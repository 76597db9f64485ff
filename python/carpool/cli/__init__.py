"""The `carpool` command, and `execute`, which offers its commands under another program."""

from carpool.cli._app import execute
from carpool.cli._app import main as main

__all__ = ["execute"]
