"""Run a function in a process of its own, so that no contender can spoil another's figures or end the run."""

import multiprocessing
import pickle
import resource
import signal
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection
from typing import Any

import psutil

from benchmarks.agreement import MissingResult, WrongValue

MEMORY_CAP = psutil.virtual_memory().total // 2

# Forks of one server that has only imported things: as clean as a new interpreter, and seconds faster.
_processes = multiprocessing.get_context("forkserver")


class Failure(Exception):
    def __init__(self, kind: str, detail: str):
        super().__init__(kind, detail)
        self.kind, self.detail = kind, detail


def preload(modules: Iterable[str]) -> None:
    """Import these once for all later processes. Any that is not installed is passed over."""
    _processes.set_forkserver_preload(list(modules))


def isolated(function: Callable[..., Any], *arguments: Any) -> Any:
    """Return `function(*arguments)` from a fresh process, or raise `Failure`."""
    receiver, sender = _processes.Pipe(duplex=False)
    process = _processes.Process(target=_serve, args=(sender, pickle.dumps((function, arguments))), daemon=True)
    process.start()
    sender.close()
    try:
        outcome = pickle.loads(receiver.recv_bytes())
    except EOFError:
        process.join()
        if process.exitcode == -signal.SIGALRM:
            raise Failure("time limit", "the first step did not end in time") from None
        raise Failure("crash", f"exit code {process.exitcode}") from None
    process.join()
    if isinstance(outcome, Failure):
        raise outcome
    return outcome


@contextmanager
def time_limit(seconds: float | None) -> Iterator[None]:
    """End this process after `seconds`. An unhandled alarm does so even in the middle of a kernel."""
    signal.setitimer(signal.ITIMER_REAL, seconds or 0)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


def _serve(sender: Connection, call: bytes) -> None:
    # Plain pickle both ways: multiprocessing's own would share tensors with a process that is about to end.
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))
    warnings.simplefilter("ignore")  # What a peer's warning announces shows up in the check of its values.
    try:
        function, arguments = pickle.loads(call)
        outcome = function(*arguments)
    except Exception as error:
        outcome = _describe(error)
    sender.send_bytes(pickle.dumps(outcome))


def _describe(error: Exception) -> Failure:
    message = " ".join(str(error).split())
    if isinstance(error, WrongValue):
        return Failure("wrong value", message)
    if isinstance(error, MissingResult):
        return Failure("incomplete", f"no result for {message}")
    if isinstance(error, MemoryError) or "can't allocate memory" in message:
        return Failure("out of memory", f"needs more than {MEMORY_CAP / 1e9:.0f} GB")
    return Failure("error", f"{type(error).__name__}: {message}")
