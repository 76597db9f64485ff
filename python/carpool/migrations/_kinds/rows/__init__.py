"""A Python function for each row."""
