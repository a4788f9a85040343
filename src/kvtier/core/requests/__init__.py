"""A request on the server: its lookup, its prefetch, its load and its stores."""
