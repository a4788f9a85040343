"""The I/O behind each tier. Nothing here decides anything."""
