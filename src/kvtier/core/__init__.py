"""Every decision of the cache. No I/O and no clock: the caller passes the time."""
