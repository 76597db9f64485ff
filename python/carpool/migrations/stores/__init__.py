"""The databases that migrations run on. Nothing here is public."""

__all__: list[str] = []
