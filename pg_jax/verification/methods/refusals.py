"""Telling an estimator that turns a shape down on purpose from one that has a fault."""

import contextlib
import dis
import sysconfig
from collections.abc import Iterator

from pg_jax._util.checks import InputError
from pg_jax._util.configured import Configured
from pg_jax.surrogate import WrongAnswer

_RAISE = dis.opmap["RAISE_VARARGS"]
_REFUSING = ValueError, AssertionError, NotImplementedError
_LIBRARY_FOLDERS = tuple(map(sysconfig.get_path, ("stdlib", "purelib", "platlib")))


class Refusal(Exception):
    """The estimator turned a shape down on purpose with `error`, as one does at a B that it cannot use."""

    def __init__(self, error: Exception) -> None:
        self.error = error


@contextlib.contextmanager
def refusals(estimator: Configured) -> Iterator[None]:
    """A block in which a deliberate error becomes a `Refusal`. Any other is let out as it is."""
    try:
        yield
    except Exception as error:
        if _is_deliberate(error, (getattr(estimator.function, "__module__", None) or "").partition(".")[0]):
            raise Refusal(error) from None
        raise


@contextlib.contextmanager
def own_errors() -> Iterator[None]:
    """Lets the estimator's own error out in place of a `Refusal`."""
    try:
        yield
    except Refusal as refusal:
        raise refusal.error from refusal.error.__cause__


def _is_deliberate(error: BaseException, home: str) -> bool:
    """Whether `error` says "not for me", from a `raise` or `assert` that the estimator's author wrote."""
    while isinstance(error, InputError) and error.__cause__ is not None:
        error = error.__cause__
    place = error.__traceback__
    while place is not None and place.tb_next is not None:
        place = place.tb_next
    if place is None or isinstance(error, WrongAnswer) or not isinstance(error, _REFUSING):
        return False
    code, package = place.tb_frame.f_code, place.tb_frame.f_globals.get("__name__", "").partition(".")[0]
    is_library = code.co_filename.startswith(_LIBRARY_FOLDERS) and package not in (home, "pg_jax", "chex")
    return code.co_code[place.tb_lasti] == _RAISE and not is_library
