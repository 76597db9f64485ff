"""The `carpool` command. Its flags are public; nothing in this package is."""

from carpool.cli._commands import main as main

__all__: list[str] = []
