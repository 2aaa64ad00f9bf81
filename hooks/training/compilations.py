"""Times each compilation by Dynamo inside an iteration, and keeps torch's reason for compiling a function again."""

from __future__ import annotations

from time import perf_counter_ns
from types import CodeType
from typing import Any, Callable

from rankprof.hooks.core.guard import guard, guarded_cleanup
from rankprof.hooks.core.patches import Patches, wrap_call
from rankprof.hooks.core.stacks import calling_stack, frame_text
from rankprof.hooks.core.upstream import loaded
from rankprof.hooks.iterations.tracker import IterationTracker
from rankprof.redaction import own_secrets, redact_message
from rankprof.schema import Compilation

_MOST_WRITTEN = 10_000
_MOST_CALLERS = 12


def _failed_guards(code: CodeType) -> list[Any]:
    failures: list[Any] = (loaded("torch._dynamo.utils", "guard_failures") or {}).get(code, [])
    return failures


class Compilations:
    """These hooks run inside Dynamo's own callback, where the usual guard would do nothing."""

    def __init__(self, tracker: IterationTracker, patches: Patches, on_compilation: Callable[[], None]) -> None:
        self._tracker, self._patches, self._on_compilation = tracker, patches, on_compilation
        self._compiled: set[str] = set()
        self._written = 0
        self.attach()

    def attach(self) -> None:
        """Call this again when the job has imported more."""
        self._patches.wrap(loaded("torch._dynamo.convert_frame"), "_compile", wrap_call(self._begin, self._end))

    @guarded_cleanup
    def _begin(self, code: object = None, *args: Any, **kwargs: Any) -> tuple[CodeType, int, int] | None:
        if guard.disabled or type(code) is not CodeType or self._written >= _MOST_WRITTEN:
            return None
        return code, len(_failed_guards(code)), perf_counter_ns()

    @guarded_cleanup
    def _end(self, begun: tuple[CodeType, int, int], error: object, result: object) -> None:
        (code, failed_before, began_ns), tracker = begun, self._tracker
        function = frame_text(code.co_filename, code.co_firstlineno, code.co_name)
        # Each earlier compilation of the function gives a reason, and the most recently used comes first.
        reasons = _failed_guards(code)[failed_before:]
        reason = str(reasons[0]) if reasons else "" if function in self._compiled else None
        self._compiled.add(function)
        self._on_compilation()
        number, innermost = tracker.current_number, tracker.open[-1:]
        if number is not None and innermost:
            callers = tuple(each for each in calling_stack() if "/_dynamo/" not in each)[-_MOST_CALLERS:]
            reason = reason and redact_message(reason.strip().partition("\n")[0], own_secrets())[:300]
            ns, self._written = perf_counter_ns() - began_ns, self._written + 1
            tracker.recorder.write(Compilation(innermost[0].phase.name, number, ns, function, callers, reason))
