"""The child process in which jobs compute.

It is spawned, since forking breaks CUDA; killed, since that is the only way to stop torch; and kept
warm, since importing torch takes seconds. Its parent never imports torch.
"""

import contextlib
import gc
import logging
import multiprocessing
import os
import signal
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection

from fedforget_server.core.backend import Backend
from fedforget_server.core.settings import Settings
from fedforget_server.erasures.assignments import Lease, helping
from fedforget_worker import logs

# A job or a check, by its lease; part of another worker's job; or a search for relearning, by the
# model's name.
Work = Lease | helping.Invitation | str

MOST_IDLE = 2  # processes: one for a job that will wait for its sites, and one for the next


@dataclass(frozen=True)
class Failure:
    message: str
    may_pass: bool  # another try could succeed
    lacked_memory: bool = False
    spoiled_the_device: bool = False  # for this process, which has to be replaced


class ComputeProcess:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.is_busy = False

    def start(self) -> None:
        spawn = multiprocessing.get_context("spawn")
        self._pipe, theirs = spawn.Pipe()
        self._process = spawn.Process(target=_serve, args=(self._settings, theirs), daemon=True)
        self._process.start()
        theirs.close()

    def stop(self) -> None:
        self._process.kill()
        self._process.join()
        self._pipe.close()
        self.is_busy = False

    def begin(self, work: Work) -> None:
        if not self._process.is_alive():
            self.start()
        self.is_busy = True
        self._pipe.send(work)

    def has_ended(self, timeout: float) -> bool:
        return self._pipe.poll(timeout)

    def failure(self) -> Failure | None:
        try:
            failure: Failure | None = self._pipe.recv()
        except EOFError, ConnectionError:
            return Failure("The process that computed it died, perhaps for lack of memory.", True)
        self.is_busy = bool(failure and failure.spoiled_the_device)
        return failure


class Processes:
    """A worker has one, and another for each job that is waiting for sites."""

    def __init__(self, settings: Settings) -> None:
        self._settings, self._lock = settings, threading.Lock()
        self._idle: list[ComputeProcess] = []  # the warmest first
        self._may_start = True

    def have_one_ready(self) -> None:
        with self._lock:
            if self._may_start and not self._idle:
                self._idle.append(self._started())

    @contextlib.contextmanager
    def lent(self) -> Iterator[ComputeProcess]:
        """If it is still computing at the end, it is killed."""
        with self._lock:
            compute = self._idle.pop(0) if self._idle else self._started()
        try:
            yield compute
        finally:
            with self._lock:
                if compute.is_busy or len(self._idle) >= MOST_IDLE:
                    compute.stop()
                else:
                    self._idle.insert(0, compute)
            self.have_one_ready()

    def stop_starting(self) -> None:
        self._may_start = False

    def stop(self) -> None:
        with self._lock:
            while self._idle:
                self._idle.pop().stop()

    def _started(self) -> ComputeProcess:
        compute = ComputeProcess(self._settings)
        compute.start()
        return compute


def _serve(settings: Settings, pipe: Connection) -> None:
    for stop_signal in (signal.SIGINT, signal.SIGTERM):  # the parent decides how to stop
        signal.signal(stop_signal, signal.SIG_IGN)
    threading.Thread(target=_exit_with_the_parent, daemon=True).start()
    logs.configure()
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # torch then faults in fewer, larger pages
    import torch

    from fedforget_worker import execution

    execution.warm_up()
    backend = Backend(settings)
    try:
        while True:
            failure = execution.attempt(backend, pipe.recv())
            if torch.cuda.is_initialized() and not (failure and failure.spoiled_the_device):
                gc.collect()
                torch.cuda.empty_cache()  # the next job may run in another process
            pipe.send(failure)
    except EOFError, ConnectionError:
        logging.getLogger(__name__).info("The worker has gone")


def _exit_with_the_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
