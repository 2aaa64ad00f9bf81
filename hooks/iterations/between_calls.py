"""Adds up how long an inference job waits for its loaders between calls, where no iteration is open to hold that."""

from __future__ import annotations

from threading import get_ident
from time import perf_counter_ns

from rankprof.hooks.core.stacks import calling_stack
from rankprof.hooks.record.recorder import Recorder


class FetchesBetweenCalls:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._thread: int | None = None  # that made the latest call. A thread that fetches ahead keeps nobody waiting
        self._calls = self._ns = self._longest_ns = self._waited_ns = 0
        self._began_ns: int | None = None
        self._stack: tuple[str, ...] = ()  # of a long fetch

    def call_begins(self) -> None:
        """Only what lies between two calls after warm-up counts."""
        if self._calls > self._recorder.settings.warmup:
            self._ns += self._waited_ns
        self._thread, self._calls, self._waited_ns = get_ident(), self._calls + 1, 0

    def fetch_begins(self) -> None:
        if get_ident() == self._thread:
            self._began_ns = perf_counter_ns()

    def fetch_ended(self) -> None:
        if self._began_ns is not None and get_ident() == self._thread:
            ns, self._began_ns = perf_counter_ns() - self._began_ns, None
            self._waited_ns += ns
            if ns > 2 * self._longest_ns:
                self._longest_ns, self._stack = ns, calling_stack()

    def describe(self) -> None:
        if self._ns:
            gaps = self._calls - self._recorder.settings.warmup - 1
            self._recorder.set_fact("fetches_between_calls", {"mean_ns": self._ns // gaps, "stack": self._stack})
