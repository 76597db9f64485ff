"""`Migrations`, and the checks of its arguments."""
