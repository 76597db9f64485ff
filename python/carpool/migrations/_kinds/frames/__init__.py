"""A function that takes and returns a data frame, as one that takes a list of rows."""
