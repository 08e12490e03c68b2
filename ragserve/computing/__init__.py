"""Computes answers. The model only fills in forms: a value for each document, or a query that SQLite runs on rows."""
