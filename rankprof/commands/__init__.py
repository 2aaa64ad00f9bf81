"""One thin file for each command."""

FAILED, BAD_INPUT = 1, 2
RUN_HELP = "a run's folder, or a folder of runs for its latest; give each node's if they shared no disk"


class BadInput(Exception):
    """Ends a command with its message, which is one line."""
