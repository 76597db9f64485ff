"""Runs any kind of migration on any store."""
