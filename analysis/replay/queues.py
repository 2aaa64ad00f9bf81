"""Gives a length to collectives whose ends were not seen, where one that was queued behind them was seen to end.

They follow one another on one path. So if they move bytes at one speed, only one speed gives the end that was seen.
"""

from __future__ import annotations

from rankprof.analysis.replay.operations import Operation
from rankprof.analysis.replay.tracks import Post

_LEAST_SHARE = 0.25  # of the largest in the queue. The time of a smaller one may be latency


def with_queued_lengths(operations: list[Operation]) -> list[Operation]:
    operations = operations.copy()
    for last in operations if not all(each.seen for each in operations) else ():
        queues = [_queue(end.post, operations) for end in last.ends if end.post.end_ns is not None]
        if queues and all(len(queue) > 1 for queue in queues):
            pace = min(map(_most_ns_per_byte, queues))
            for post in queues[0]:
                wire_ns = max(0, round(pace * (post.row.size_bytes or 0)))
                operations[post.operation] = operations[post.operation]._replace(wire_ns=wire_ns, seen=True)
    return operations


def _queue(last: Post, operations: list[Operation]) -> list[Post]:
    """That post, and then the like ones with unseen ends that came just before it."""
    queue = [last]
    while len(queue[-1].before) == 1 and not operations[queue[-1].before[0].operation].seen:
        queue.append(queue[-1].before[0])
    sizes = [each.row.size_bytes or 0 for each in queue]
    is_alike = all(each.row.name == last.row.name and each.row.peer is None for each in queue)
    return queue if is_alike and sizes[0] > _LEAST_SHARE * max(sizes) else [last]


def _most_ns_per_byte(queue: list[Post]) -> float:
    """From the time at which each was issued, it and all behind it were over by the last one's end."""
    size_bytes, paces = 0, []
    for post in queue:
        size_bytes += post.row.size_bytes or 0
        paces.append(((queue[0].end_ns or 0) - post.front_ns) / size_bytes)
    return min(paces)
