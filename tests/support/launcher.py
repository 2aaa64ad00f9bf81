"""Runs torchrun in a fork of this process. Importing torch once more would take a third of most jobs' time."""

import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import torch.distributed.run


class ForkedLauncher:
    """It has as much of `subprocess.Popen` as `harness.finish` needs. The ranks are ordinary new processes."""

    def __init__(self, command, folder, env):
        Path(folder).mkdir(parents=True, exist_ok=True)
        arguments = [str(part) for part in command[command.index("torch.distributed.run") + 1 :]]
        self._outputs = [tempfile.TemporaryFile("a+") for _ in range(2)]  # noqa: SIM115
        self._process = multiprocessing.get_context("fork").Process(target=self._launch, args=(arguments, folder, env))
        self._process.start()

    def _launch(self, arguments, folder, env):
        os.chdir(folder)
        os.environ.clear()
        os.environ.update(env)
        for number, file in enumerate(self._outputs, 1):
            os.dup2(file.fileno(), number)
        sys.stdout, sys.stderr = self._outputs
        torch.distributed.run.main(arguments)

    @property
    def returncode(self):
        return self._process.exitcode

    def communicate(self, timeout):
        self._process.join(timeout)
        if self.returncode is None:
            raise subprocess.TimeoutExpired("torchrun", timeout)
        texts = []
        for file in self._outputs:
            with file:
                file.seek(0)
                texts.append(file.read())
        return texts

    def send_signal(self, number):
        if self.returncode is None:
            os.kill(self._process.pid, number)

    def kill(self):
        self.send_signal(signal.SIGKILL)
