"""Terminal prompts."""

import sys


def print_prompt(message: str) -> None:
    """Print `message` on standard error, after discarding buffered input so that an earlier Enter cannot confirm it."""
    if sys.stdin and sys.stdin.isatty():
        if sys.platform == "win32":
            import msvcrt

            while msvcrt.kbhit():
                msvcrt.getwch()
        else:
            import termios

            termios.tcflush(sys.stdin, termios.TCIFLUSH)
    print(message, file=sys.stderr, flush=True)
