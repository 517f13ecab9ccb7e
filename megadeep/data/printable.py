"""Users' text made safe to print."""


def printable(text: str) -> str:
    """`text` on one line, with control characters spelled out, so that it cannot steer a terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
