"""What callers know of the future: prefixes to retain, and to warm."""
