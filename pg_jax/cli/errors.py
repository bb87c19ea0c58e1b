"""Errors as a few lines. Only a fault in pg_jax itself gets a traceback."""

import os
import sys
import traceback
import warnings
from collections.abc import Callable
from pathlib import Path

from pg_jax._util.checks import InputError

MISTAKE, FAULT, INTERRUPTED, TERMINATED = 2, 70, 130, 143
_RESUMES = "If it was training, the same command goes on from the last checkpoint."

# The files that the command line named, as `reading.from_file` runs them.
USER_FILES: set[Path] = set()


def explained(command: Callable[[], int]) -> int:
    """The exit status of `command`, with any error or warning printed plainly."""
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _say(f"warning: {message}")
            return command()
    except KeyboardInterrupt:
        _say(f"interrupted. {_RESUMES}")
        return INTERRUPTED
    except BrokenPipeError:
        # The reader has left, as `head` does. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + 13
    except (Exception, SystemExit) as error:
        if isinstance(error, SystemExit) and error.code == TERMINATED:
            _say(f"terminated. {_RESUMES}")
            return TERMINATED
        place = _place(error)
        if isinstance(error, InputError | OSError | MemoryError):
            _say("\n".join([f"error: {str(error) or 'out of memory'}", *_notes(error), *place]))
        elif place:
            text = error.msg if isinstance(error, SyntaxError) else str(error).strip().partition("\n")[0]
            _say("\n".join([f"error: {type(error).__name__}: {text}", *place]))
        else:
            traceback.print_exc()
            return FAULT
        return MISTAKE


def _place(error: BaseException | None) -> list[str]:
    """The last line of the user's own code on the way to the error, or to its cause."""
    if error is None:
        return []
    frames = [(f.filename, f.lineno, f.line) for f in traceback.extract_tb(error.__traceback__)]
    if isinstance(error, SyntaxError):
        frames.append((error.filename or "", error.lineno, error.text))
    for file, number, line in reversed(frames):
        if any(Path(file).parent == own.parent for own in USER_FILES) and file.endswith(".py"):
            return [f"  in {file}, line {number}", f"    {(line or '').strip()}"]
    return _place(error.__cause__)


def _notes(error: BaseException) -> list[str]:
    return [note for note in getattr(error, "__notes__", []) if "JAX has removed" not in note]


def _say(text: str) -> None:
    print(f"pg-jax: {text}", file=sys.stderr)
