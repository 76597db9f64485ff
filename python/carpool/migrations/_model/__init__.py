"""Plain data and errors. Nothing here does I/O."""
