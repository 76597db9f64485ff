"""What the kinds that walk a table share."""
