"""Other programs' text, made safe to print."""


def printable(text: str) -> str:
    """Escapes control characters, which a terminal would otherwise obey."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
