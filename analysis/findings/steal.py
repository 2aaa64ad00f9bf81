"""Tells the pauses in which a hypervisor took a host's cores away from those that the job itself made."""

from __future__ import annotations

import numpy as np

from rankprof.analysis.arrays import Array
from rankprof.analysis.findings.pauses import excess_ns, period_of, without_pauses_ns
from rankprof.analysis.runs.series import Series
from rankprof.analysis.wording import listed

_LEAST_SHARE = 0.6  # of a pause, that must have been stolen at about that time
_FEWEST_REGULAR = 4


def stolen_pauses(series: Series, lost_ns: Array) -> tuple[Array, list[str]]:
    """Which iterations' pauses were stolen, and on which hosts. Stolen time explains only one pause."""
    is_stolen, hosts = np.zeros(len(series), bool), dict[str, None]()
    long = series.numbers[lost_ns > lost_ns.max(initial=0) / 4]
    if len(long) >= _FEWEST_REGULAR and (period_of(long) or 1) > 1:  # a hypervisor does not count iterations
        return is_stolen, []
    # Ranks on one host see the same counters.
    by_host = {record.header.host: at for at, record in enumerate(series.records) if record.steals}
    for host, position in by_host.items():
        table, rows = series.tables[position], series.rows[position]
        starts_ns = table["at_us"][rows] * 1e3
        ends_ns = starts_ns + np.fmax(table["host_ns"][rows], table["device_ns"][rows])
        began_ns, length_ns, left_ns = np.array(series.records[position].steals, float).T
        for row in np.flatnonzero((lost_ns > 0) & ~is_stolen).tolist():
            during = (began_ns < ends_ns[row]) & (began_ns + length_ns > starts_ns[row])
            if (stolen_ns := left_ns[during].sum()) >= _LEAST_SHARE * lost_ns[row]:
                left_ns[during] *= max(0, 1 - lost_ns[row] / stolen_ns)
                is_stolen[row], hosts[host] = True, None
    return is_stolen, list(hosts)


def stolen_ns(series: Series) -> Array:
    """By iteration: the length of its pause, if that was stolen."""
    if not any(record.steals for record in series.records):
        return np.zeros(len(series))
    lost_ns = excess_ns(without_pauses_ns(series))
    return np.where(stolen_pauses(series, lost_ns)[0], lost_ns, 0)


def stealing_text(hosts: list[str]) -> str:
    return f"while the hypervisor took cores away from the host{'s' * (len(hosts) > 1)} {listed(hosts)}"
