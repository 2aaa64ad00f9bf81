"""Decides which iterations of a phase get detail, and which get stack samples. Both must be too rare to show."""

from __future__ import annotations

_ALWAYS_DETAILED = 2  # by default these are the warm-up, which is left out of the timings
EARLY_ITERATIONS = 32  # a short run is timed on these alone, so they get detail only as far as that is harmless
_HARMLESS_NS, _HARMLESS_SHARE = 1_000_000, 0.01
_SHOWING_SHARE = 0.05  # in an accelerator's iteration of a few ms, even a delay under `_HARMLESS_NS` shows
_STARVED_SHARE = 0.1  # of the stack samples. From this share on, torch-npu's launching thread sets the pace
_SPARSE_RATE = 1 / 8  # of the early iterations, where that is so or the job has a ring
_EARLY_TIME_BUDGET = 0.002  # of the early iterations' time, if detail in all of them would not be harmless
_FIRST_FEW, _AFTER_THE_FIRST_FEW = 10, 5  # from then on one sample weighs less, so that budget is multiplied
_SAMPLES_FOR_A_VERDICT = 8  # that budget goes on until a phase has about so many iterations with detail
TIME_BUDGET = 0.0005  # of the later iterations' time
BYTE_BUDGET_PER_S = 8e6 / 3600

_SLOWER, _SLOWER_NS, _SLOWER_IN_A_ROW = 1.07, 2_000_000, 3
_BURST, _SHORT_BURST = 10, 3  # iterations; the second is for a job that detail slows down
_BURSTS_SAVED = 3
_BURST_SHARE = 0.2  # of all detail, in the long run
# Once the pace differs so much from that of the last detail, the next two iterations at these steps get detail.
_OTHER_PACE, _CHECK_EVERY, _CHECK_SHARE = 1.2, 8, 2 / _BURST

# A ring's means are exported as the whole run's. So whatever the budget, its samples lie at most about an eighth of
# the run so far apart, which makes 55 more samples in 30,000 iterations.
_RING_SAMPLES = 8

# What one row costs, without events and with them: to mark on the training thread, and at most in all.
_MARK_NS = {False: 10_000, True: 30_000}
_ROW_NS = {False: 30_000, True: 50_000}
_MOST_SLOWER = 3  # a host may take up to so many times as long to mark. Beyond that, something else has held it up
_ROW_BYTES = 72
_READINGS_NS = 500_000  # for the allocator's statistics, at the edges of one iteration's parts and modules
_DETAIL_NS = 5_000_000  # for hooking DDP's reductions, and for running code that has long left the caches
_DETAIL_ROWS = 2  # a detail line's own cost, in rows

# Stacks are sampled in all of a phase's first iterations, then in fewer and fewer, down to a lasting share.
_STACKS_IN_FIRST, _STACKS_IF_SHORT, _FIRST_STACKS_NS = 64, 256, 1e9  # short iterations get more, up to that time
_STACKS_LATER = 0.4  # times that count, over the iteration's number, is its chance
_LASTING_STACK_SHARE, _LEAST_STACK_GAP_NS = 0.02, 10e9
_TOO_SHORT_FOR_STACKS_NS = 500_000  # few such iterations would get a sample
_LEAST_PERIOD_NS, _SAMPLES_IN_ITERATION = 3_000_000, 100
# By this share, samples may delay an iteration. A short run needs more of them to tell its idle time, but the first few
# iterations may be all that a sweep is timed on.
_STACK_BUDGET, _EARLY_STACK_BUDGET = 0.01, 0.04
_OVERDUE, _OVERDUE_NS = 1.5, 50_000_000


def position(number: int) -> float:
    """Spreads iteration numbers evenly over [0, 1), the same way on every rank.

    A rank samples the iterations below its rate, so a lower rate's sample lies within a higher one's.
    """
    return (number * 0x9E3779B97F4A7C15 & (1 << 64) - 1) / 2**64


class Sampler:
    def __init__(self, warmup: int = _ALWAYS_DETAILED) -> None:
        self.rate = self._early_rate = 1.0
        self.has_ring = False
        self._small_delay_shows = False
        self._first_timed = warmup
        self._exposed_share = self._slower = 1.0
        self._samples = self._starved_samples = 0
        self._delay_ns = 0.0  # that detail adds to an iteration
        self._burst_until = self._check_until = 0
        self._detailed_pace_ns = 0.0
        self._usual_ns = 0.0
        self._slower_in_a_row = 0
        self._bursts = float(_BURSTS_SAVED)

    def wants(self, number: int) -> bool:
        needs_some = self.has_ring or self._small_delay_shows
        if number < _ALWAYS_DETAILED or number < self._burst_until or (needs_some and number == self._first_timed):
            return True
        if number < self._check_until and not number % _CHECK_EVERY:
            return True
        if number < _FIRST_FEW:
            return position(number) < self._early_rate
        if number < EARLY_ITERATIONS:
            return position(number) < max(self._early_rate * _AFTER_THE_FIRST_FEW, needs_some * _SPARSE_RATE)
        rate = max(self.rate, _RING_SAMPLES / number) if self.has_ring else self.rate
        early_rate = self._early_rate * _AFTER_THE_FIRST_FEW
        return position(number) < (max(rate, early_rate) if number * early_rate < _SAMPLES_FOR_A_VERDICT else rate)

    def wants_stacks(self, number: int) -> bool:
        """Its choice does not follow that of detail, whose own cost would then show in most of the samples."""
        if number < self._first_timed or number < self._burst_until:
            return number >= self._first_timed
        if (usual_ns := self._usual_ns) < _TOO_SHORT_FOR_STACKS_NS:
            return number < _STACKS_IN_FIRST
        first = max(_STACKS_IN_FIRST, min(_STACKS_IF_SHORT, _FIRST_STACKS_NS / usual_ns))
        lasting_rate = min(_LASTING_STACK_SHARE, usual_ns / _LEAST_STACK_GAP_NS)
        return number < first or 1 - position(number) <= max(_STACKS_LATER * first / number, lasting_rate)

    @property
    def stack_period_ns(self) -> int:
        return max(_LEAST_PERIOD_NS, int(self._usual_ns) // _SAMPLES_IN_ITERATION)

    def stack_budget(self, number: int) -> float:
        return _EARLY_STACK_BUDGET if _FIRST_FEW <= number < _STACKS_IN_FIRST else _STACK_BUDGET

    def is_overdue(self, age_ns: int) -> bool:
        return 0 < self._usual_ns * _OVERDUE < age_ns - _OVERDUE_NS

    def watch(self, iteration_ns: int, number: int, next_number: int) -> None:
        """When iterations turn slower, the next few get detail. Every rank sees that at once, without talking."""
        if self._early_rate < 1:  # an iteration with detail, or a first one, takes longer than the rest
            self._early_rate = min(self._early_rate, _EARLY_TIME_BUDGET * iteration_ns / self._delay_ns)
        if number < self._burst_until:  # detail may be what slowed it, and one burst would then start the next
            return
        usual_ns = self._usual_ns
        if iteration_ns < usual_ns * _SLOWER + _SLOWER_NS:
            self._usual_ns, self._slower_in_a_row = min(0.8 * usual_ns + 0.2 * iteration_ns, 2.0 * iteration_ns), 0
            if abs(usual_ns - self._detailed_pace_ns) > _SLOWER_NS and next_number >= max(
                self._check_until, EARLY_ITERATIONS
            ):
                self._check_pace(next_number)
        elif self._slower_in_a_row < _SLOWER_IN_A_ROW - 1:
            self._slower_in_a_row += 1
        else:
            self._usual_ns, self._slower_in_a_row = iteration_ns, 0
            if self._bursts >= 1 and next_number + _BURST // 2 > max(self._burst_until, EARLY_ITERATIONS):
                self._bursts, self._detailed_pace_ns = self._bursts - 1, iteration_ns
                self._burst_until = next_number + (_BURST if self._early_rate >= 1 else _SHORT_BURST)

    def _check_pace(self, next_number: int) -> None:
        """A job that has become quicker, or slower little by little, is no longer like its iterations with detail.

        Ranks see that a few iterations apart, so they choose round numbers. One burst stays saved for a slowdown.
        """
        self._detailed_pace_ns = self._detailed_pace_ns or self._usual_ns
        if not 1 / _OTHER_PACE < self._detailed_pace_ns / max(self._usual_ns, 1) < _OTHER_PACE and self._bursts >= 2:
            self._bursts -= _CHECK_SHARE
            self._check_until = next_number + 2 * _CHECK_EVERY

    def count_samples(self, count: int, starved: int) -> None:
        """In `starved` of them, the device was waiting for torch-npu's launching thread."""
        self._samples += count
        self._starved_samples += starved

    def estimate_distortion(self, rows: int, iteration_ns: int, with_events: bool, is_behind: bool = False) -> None:
        """Sets the early rate. Marking delays an iteration only where the device is waiting for the host.

        It delays nothing if the device `is_behind` by a whole iteration. But if a launching thread is what lags, each
        of our events adds to that thread's work.
        """
        launching_lags = self._starved_samples > _STARVED_SHARE * self._samples
        exposed_share = 1 if launching_lags else 0 if is_behind else self._exposed_share
        delay_ns = self._delay_ns = rows * _MARK_NS[with_events] * self._slower * exposed_share
        harmless = delay_ns <= max(_HARMLESS_NS, _HARMLESS_SHARE * iteration_ns)
        self._early_rate = 1.0 if harmless else _EARLY_TIME_BUDGET * iteration_ns / delay_ns

    def learn(
        self, rows: int, iteration_ns: int, with_events: bool, exposed_share: float = 1.0, own_ns: int = 0
    ) -> None:
        """`exposed_share` is the share of the iteration's events at which the device was waiting for a host.

        `own_ns` is the time that the hooks on transfers were measured to take.
        """
        if with_events and rows:
            self._slower = min(max(own_ns / (rows * _MARK_NS[True]), 1), _MOST_SLOWER)
        self._exposed_share, self._detailed_pace_ns = exposed_share, self._usual_ns
        self.estimate_distortion(rows, iteration_ns, with_events)
        if with_events and self._early_rate >= 1:
            self._delay_ns += _READINGS_NS * exposed_share
            self._small_delay_shows = self._delay_ns > _SHOWING_SHARE * iteration_ns
            if self._small_delay_shows:
                self._early_rate = _EARLY_TIME_BUDGET * iteration_ns / self._delay_ns
        rows += _DETAIL_ROWS
        by_time = TIME_BUDGET * iteration_ns / (_DETAIL_NS + rows * _ROW_NS[with_events])
        by_bytes = BYTE_BUDGET_PER_S * iteration_ns / 1e9 / (rows * _ROW_BYTES)
        self._bursts = min(_BURSTS_SAVED, self._bursts + _BURST_SHARE / _BURST)
        # The rate falls at once and rises slowly, so that one long iteration does not set it.
        self.rate = min(1.0, by_time, by_bytes, 2 * self.rate)
