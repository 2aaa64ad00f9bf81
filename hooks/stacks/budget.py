"""Keeps samples far enough apart that they do not slow the iterations which they measure."""

from __future__ import annotations

_DELAY_PER_CPU = 1.5  # the training thread waits for all of our time, and then to be woken
_MEMORY = 16  # samples


class Budget:
    """A sample delays the job only if the training thread was running, and the device had nothing to hide that."""

    def __init__(self) -> None:
        self._cpu_ns, self._exposed_share = 150_000.0, 1.0
        self._count = 1  # the guess above counts as one sample, since a short run is over after a dozen

    def note(self, cpu_ns: int, is_idle: bool | None, running_share: float | None) -> None:
        exposed = (is_idle is not False) * (1 if running_share is None else min(running_share, 1))
        self._count = min(self._count + 1, _MEMORY)
        self._exposed_share += (exposed - self._exposed_share) / self._count
        # Describing a new stack takes far longer than the usual sample does, and is done once.
        self._cpu_ns += (min(cpu_ns, 2 * self._cpu_ns) - self._cpu_ns) / self._count

    def least_period_ns(self, share: float) -> int:
        """At which samples delay the job by that share of its time."""
        return int(_DELAY_PER_CPU * self._cpu_ns * self._exposed_share / share)
