"""A process for each contender, so that none can spoil another's figures or end the run."""

import multiprocessing
import operator
import os
import pickle
import resource
import signal
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from multiprocessing.connection import Connection
from typing import Any

import psutil
import torch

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
    # Otherwise a library that asks for a GPU as it is imported starts CUDA, which no fork could then use.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    _processes.set_forkserver_preload(list(modules))


class Worker(AbstractContextManager):
    """A fresh process that keeps a copy of `subject` from one call to the next."""

    def __init__(self, subject: Any):
        self._connection, theirs = _processes.Pipe()
        self._process = _processes.Process(target=_serve, args=(theirs, pickle.dumps(subject)), daemon=True)
        self._process.start()
        theirs.close()

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Return `function(subject, *arguments)`, or raise `Failure`."""
        try:
            self._connection.send_bytes(pickle.dumps((function, arguments)))
            outcome = pickle.loads(self._connection.recv_bytes())
        except (EOFError, ConnectionError):
            self._process.join()
            if self._process.exitcode == -signal.SIGALRM:
                raise Failure("time limit", "the first step did not end in time") from None
            raise Failure("crash", f"exit code {self._process.exitcode}") from None
        if isinstance(outcome, Failure):
            raise outcome
        return outcome

    def close(self) -> None:
        self._connection.close()
        self._process.join()

    def __exit__(self, *error: object) -> None:
        self.close()


def isolated(function: Callable[..., Any], *arguments: Any) -> Any:
    """Return `function(*arguments)` from a fresh process, or raise `Failure`."""
    with Worker(function) as worker:
        return worker.call(operator.call, *arguments)


def cap_memory() -> None:
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))


@contextmanager
def time_limit(seconds: float | None) -> Iterator[None]:
    """End this process after `seconds`. An unhandled alarm does so even in the middle of a kernel."""
    signal.setitimer(signal.ITIMER_REAL, seconds or 0)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


def _serve(connection: Connection, pickled: bytes) -> None:
    # Plain pickle both ways: multiprocessing's own would share tensors with a process that is about to end.
    warnings.simplefilter("ignore")  # What a peer's warning announces shows up in the check of its values.
    subject = pickle.loads(pickled)
    with suppress(EOFError, ConnectionError, KeyboardInterrupt):
        while True:
            function, arguments = pickle.loads(connection.recv_bytes())
            try:
                outcome = function(subject, *arguments)
            except Exception as error:
                outcome = _describe(error)
            connection.send_bytes(pickle.dumps(outcome))


def _describe(error: Exception) -> Failure:
    message = " ".join(str(error).split())
    if isinstance(error, WrongValue):
        return Failure("wrong value", message)
    if isinstance(error, MissingResult):
        return Failure("incomplete", f"no result for {message}")
    if isinstance(error, MemoryError) or "can't allocate memory" in message:
        return Failure("out of memory", f"needs more than {MEMORY_CAP / 1e9:.0f} GB")
    if isinstance(error, torch.OutOfMemoryError):
        return Failure("out of memory", "needs more than the device has")
    return Failure("error", f"{type(error).__name__}: {message}")
