"""In an engine's scheduler: what to look up, load and store. Start with `tracker.py`."""
