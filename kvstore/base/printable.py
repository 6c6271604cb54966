"""Other programs' text, made safe to print."""


def printable(text: str) -> str:
    """A terminal would obey the escapes in it."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
