"""One iteration of all ranks as a graph. A node is reached some time after the last of those before it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from rankprof.analysis.replay.operations import Operation
from rankprof.analysis.replay.tracks import Post, Queued, Track, Wait, Work


class Piece(NamedTuple):
    """Work that lies between two nodes."""

    node: int
    track: int
    activity: int
    ns: int
    issued: int  # how many transfers its rank has issued before it


class Graph:
    """The first nodes are the ranks' starts, and the next are the operations' ends."""

    def __init__(self, tracks: list[Track], operations: list[Operation]) -> None:
        self.pieces: list[Piece] = []
        self.first_operation = len(tracks)
        self.fixed_ns: dict[int, int] = {}  # for nodes that are neither work nor a known operation
        self.queuing: list[tuple[int, int, int]] = []  # a node that stands for a host's time, its track, and that time
        self._before: list[list[int]] = [[] for _ in range(len(tracks) + len(operations))]
        self._waited_ns: dict[int, int] = {}
        self._posted: dict[Post, int] = {}
        self._meetings = self._unseen_collectives(tracks)
        self._last = [self._follow(index, track) for index, track in enumerate(tracks)]
        for node, operation in enumerate(operations, self.first_operation):
            earlier = (self.first_operation + each.operation for end in operation.ends for each in end.post.before)
            self._before[node] = list({*(self._posted[end.post] for end in operation.ends), *earlier} - {node})
        self._order = [(node, self._before[node]) for node in self._sorted() if self._before[node]]
        self.size = len(self._before)
        del self._posted, self._before

    def _add(self, *before: int) -> int:
        self._before.append(list(before))
        return len(self._before) - 1

    def _unseen_collectives(self, tracks: list[Track]) -> list[int]:
        """Where only the waits for DDP's reductions can be seen, each stands for a collective of all ranks."""
        waits = [[event for event in track.events if isinstance(event, Wait) and _unseen(event)] for track in tracks]
        if len(set(map(len, waits))) != 1:
            return []
        meetings = [self._add() for _ in waits[0]]
        for node, alike in zip(meetings, zip(*waits)):
            self.fixed_ns[node] = min(wait.end_ns - wait.start_ns for wait in alike)
        return meetings

    def _follow(self, index: int, track: Track) -> int:
        node, working, issued, meetings = index, False, 0, iter(self._meetings)
        empty_at: dict[int, int] = {}
        for event in track.events:
            if isinstance(event, Work):
                node, working = node if working else self._add(node), True
                self.pieces.append(Piece(node, index, event.activity, event.ns, issued))
                continue
            working = False
            if isinstance(event, Queued):
                if event.bound is None:
                    empty_at[event.at_ns] = node
                else:
                    queued = self._add(empty_at[event.bound.empty_at_ns])
                    self.queuing.append((queued, index, event.bound.ns))
                    node = self._add(node, queued)
            elif isinstance(event, Post):
                self._posted[event], issued = node, issued + 1
            elif event.posts:
                node = self._add(node, *{self.first_operation + post.operation for post in event.posts})
                self._waited_ns[node] = event.end_ns - event.start_ns
            elif self._meetings and _unseen(event):
                meeting = next(meetings)
                self._before[meeting].append(node)
                node = self._add(node, meeting)
                self._waited_ns[node] = event.end_ns - event.start_ns
        return node

    def _sorted(self) -> list[int]:
        following: list[list[int]] = [[] for _ in self._before]
        missing = [len(before) for before in self._before]
        for node, before in enumerate(self._before):
            for earlier in before:
                following[earlier].append(node)
        order = [node for node, count in enumerate(missing) if not count]
        placed, done = [False] * len(missing), 0
        waits = iter(sorted(self._waited_ns, key=self._waited_ns.__getitem__))
        stuck: list[int] = []
        while done < len(missing):
            if done == len(order):
                stuck = [node for node in (*stuck, *waits) if not placed[node]]
                order.append(self._unblock(stuck, placed))
                missing[order[-1]] = -1
            placed[order[done]] = True
            for node in following[order[done]]:
                missing[node] -= 1
                if not missing[node]:
                    order.append(node)
            done += 1
        return order

    def _unblock(self, waits: list[int], placed: list[bool]) -> int:
        """The job did not deadlock, so some send was buffered. We take the shortest wait that a rank has reached."""
        reached = (node for node in waits if placed[self._before[node][0]])
        node = next(reached, None) or placed.index(False)
        self._before[node] = [earlier for earlier in self._before[node] if placed[earlier]]
        return node

    def play(self, starts: Sequence[float], lengths: list[float]) -> list[float]:
        """Returns when each rank is done. `lengths` is by node, and is used up."""
        times = lengths
        times[: len(starts)] = starts
        at = times.__getitem__
        for node, before in self._order:
            times[node] += times[before[0]] if len(before) == 1 else max(map(at, before))
        return [times[node] for node in self._last]


def _unseen(wait: Wait) -> bool:
    return not wait.posts and not wait.name
