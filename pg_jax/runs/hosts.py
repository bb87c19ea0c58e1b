"""Hosts that share a sweep. There are several only if the caller has run `jax.distributed.initialize`.

They train apart and meet in the results folder, so all that passes between them is a few words.
"""

import contextlib
import itertools
import json
import signal
import threading
import time
from collections.abc import Iterator
from typing import Any

import jax

from pg_jax._util.checks import InputError
from pg_jax._xla.distributed import coordinator_client

_SWEEPS = itertools.count()
_LONGEST_PAUSE = 0.5


class Hosts:
    """The hosts of one sweep, as this one sees them. Alone, it needs no coordinator."""

    def __init__(self) -> None:
        self.index, self.count = jax.process_index(), jax.process_count()
        self._client = coordinator_client() if self.count > 1 else None
        if self.count > 1 and self._client is None:
            raise InputError(
                f"JAX sees {self.count} hosts, as on a TPU pod, but they have no coordinator to meet at. "
                "Call jax.distributed.initialize() before anything else, or pass --distributed."
            )
        self._place, self._meetings = f"pg_jax/{next(_SWEEPS)}", itertools.count()

    def gather(self, value: Any) -> list[Any]:
        """Every host's `value`, which must be JSON, once all have given theirs.

        Hosts wait for each other as long as a sweep takes. JAX ends them all when one stops answering.
        """
        if self.count == 1:
            return [value]
        meeting, pause = str(next(self._meetings)), 0.002
        self._tell(meeting, value)
        while len(given := self._told(meeting)) < self.count:
            self.check()
            time.sleep(pause := min(2 * pause, _LONGEST_PAUSE))
        return [given[host] for host in range(self.count)]

    def check(self) -> None:
        """Stops this host if another has stopped."""
        if self.count > 1 and (stopped := self._told("stopped")):
            raise _OtherHostStopped(f"Host {min(stopped)} stopped: {stopped[min(stopped)]}")

    def stop(self, error: BaseException) -> None:
        """Tells the others why this host stops, and does not wait for them."""
        if not isinstance(error, _OtherHostStopped):
            self._tell("stopped", str(error) if isinstance(error, Exception) else "it was told to.")

    def _tell(self, topic: str, value: Any) -> None:
        if self._client is not None:
            self._client.key_value_set(f"{self._place}/{topic}/{self.index}", json.dumps(value), True)

    def _told(self, topic: str) -> dict[int, Any]:
        assert self._client is not None
        entries = self._client.key_value_dir_get(f"{self._place}/{topic}/")
        return {int(key.rpartition("/")[2]): json.loads(text) for key, text in entries}


class _OtherHostStopped(InputError):
    """With the other host's reason."""


@contextlib.contextmanager
def together() -> Iterator[Hosts]:
    """A block in which a host that stops, for any reason, does so at once, and the others follow."""
    hosts = Hosts()
    # JAX's preemption service takes SIGTERM for itself, unseen by Python, and then does nothing.
    takes_signal = hosts.count > 1 and threading.current_thread() is threading.main_thread()
    takes_signal = takes_signal and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    if takes_signal:
        signal.signal(signal.SIGTERM, _terminate)
    try:
        yield hosts
    except BaseException as error:
        hosts.stop(error)
        raise
    finally:
        if takes_signal:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _terminate(number: int, frame: Any) -> None:
    raise SystemExit(128 + number)
