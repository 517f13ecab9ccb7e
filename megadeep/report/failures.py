"""Finds the line that says why a run failed, in its failure notice or in the output that a sweep kept."""

import re

_ERROR = "megadeep: error: "
# A traceback's frames are indented, and its exception is the first line that is not. Notes may follow that.
_EXCEPTION = re.compile(r"^Traceback \(most recent call last\):\n(?:\s.*\n)*(.+)", re.MULTILINE)


def cause_in_message(message: str) -> str:
    """The last exception of a message with tracebacks, or else its first line."""
    return "".join(_EXCEPTION.findall(message)[-1:] or message.splitlines()[:1])


def cause_in_output(output: str) -> str | None:
    """Looks only at the last start. Returns None if that printed no error."""
    last_start = output.rpartition("\n$ megadeep train ")[2]
    if _ERROR in last_start:
        return cause_in_message(last_start.rpartition(_ERROR)[2])
    return "".join(_EXCEPTION.findall(last_start)[-1:]) or None
