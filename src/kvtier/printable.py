"""Others' text, such as a server's error or an engine's log, made safe to show."""


def printable(text: str, keep: str = "\n\t") -> str:
    """Spells out the characters that a terminal would obey, as Python writes them."""
    return "".join(c if c.isprintable() or c in keep else repr(c)[1:-1] for c in text)
