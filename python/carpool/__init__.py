"""carpool makes many small pieces of work travel together."""
