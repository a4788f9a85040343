"""Grants slots to workers: to read from for a load, and to write into for a store."""
