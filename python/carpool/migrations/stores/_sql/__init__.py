"""What the SQL stores share. Each database's folder fills in these classes, in files so named.

dialect     how its SQL is spelled
connection  the driver, on a thread of its own: statements, transactions and errors
table       a table as the catalog describes it, and the statements that touch many rows
store       carpool's own tables, looking tables up, and the user's raw SQL
"""
