"""Slots and files take whole pages, as O_DIRECT needs."""

PAGE_BYTES = 4096


def padded(size: int) -> int:
    rest = size % PAGE_BYTES
    return size + PAGE_BYTES - rest if rest else size


def file_bytes(size: int) -> int:
    """With its header."""
    return PAGE_BYTES + padded(size)
