"""The kinds of migration. Each runs one batch, from a position and at a size."""
