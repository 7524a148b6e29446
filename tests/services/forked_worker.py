"""Run `featurestream worker` from a fork server, which saves seconds of imports per start."""

import multiprocessing
import os
import signal
import sys
from typing import override

from tests.services.processes import WorkerProcess

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["tests.services.preload"])


class ForkedWorker(WorkerProcess):
    """A worker process. `initializer` runs in the next process that starts, and only there."""

    def __init__(self, connection, directory, *options, session_timeout=1.5, initializer=None):
        super().__init__(connection, directory, *options, session_timeout=session_timeout)
        self.initializer = initializer

    @override
    def start(self):
        self.log_path.touch()
        self._log_offset = self.log_path.stat().st_size
        self.process = _CONTEXT.Process(
            target=_run_command,
            args=([*map(str, self.arguments)], self._environment, self.log_path, self.initializer),
        )
        self.initializer = None
        self.process.start()

    @override
    def kill(self):
        self.process.kill()
        self.process.join()

    @property
    @override
    def is_alive(self):
        return self.process.is_alive()

    @property
    def assignment_count(self):
        return self.read_output().count("partitions assigned")

    def pause_process(self):
        os.kill(self.process.pid, signal.SIGSTOP)

    def resume_process(self):
        os.kill(self.process.pid, signal.SIGCONT)

    def wait_for_exit(self, timeout=60):
        """Return the exit code, or None if the process still runs after `timeout` seconds."""
        self.process.join(timeout)
        return self.process.exitcode


def _run_command(arguments, environment, log_path, initializer):
    from featurestream.cli import main

    with log_path.open("ab") as log:
        for descriptor in 1, 2:
            os.dup2(log.fileno(), descriptor)
    os.environ.clear()
    os.environ.update(environment)
    sys.argv = ["featurestream", *arguments]
    if initializer:
        initializer()
    main()
