"""Each rank's pipeline stage: what its framework said, or else what its sends and receives show."""

from __future__ import annotations

from rankprof.analysis.readers.record import Record
from rankprof.analysis.replay.tracks import Post, Track
from rankprof.analysis.runs.detection import coordinates_of
from rankprof.schema import RECV, SEND


def declared_stages(records: list[Record]) -> list[int] | None:
    places = [coordinates_of(record) for record in records]
    return (
        [place["pp"] for place in places]
        if any(place.get("pp") for place in places) and all("pp" in place for place in places)
        else None
    )


def stages_seen(tracks: list[Track]) -> list[int]:
    """A first stage sends before it receives. Each later one receives, and only then sends. Otherwise all are 0."""
    none = [0] * len(tracks)
    lone = {track.rank: [post for post in track.posts if _between_stages(post)] for track in tracks}
    source: dict[int, int | None] = {}
    for rank, posts in lone.items():
        if not posts:
            return none
        first = min(posts, key=lambda post: post.start_ns if post.latest_ns is None else post.latest_ns)
        source[rank] = first.row.peer if first.row.name == RECV else None
        sent_ns = min((post.start_ns for post in posts if post.row.name == SEND), default=None)
        if first.row.name == RECV and sent_ns is not None and sent_ns < (first.latest_ns or first.start_ns + 1):
            return none
    pairs = {frozenset((rank, post.row.peer)) for rank, posts in lone.items() for post in posts}
    following = {earlier: rank for rank, earlier in source.items() if earlier is not None}
    stages: dict[int, int] = {}
    for head in (rank for rank, earlier in source.items() if earlier is None):
        chain = [head]
        while chain[-1] in following:
            chain.append(following[chain[-1]])
        stages.update((rank, stage) for stage, rank in enumerate(chain))
    whole = len(stages) == len(tracks) and len(pairs) == len(following)
    return [stages[track.rank] for track in tracks] if whole else none


def _between_stages(post: Post) -> bool:
    return post.row.name in (SEND, RECV) and post.row.peer is not None and not post.in_ring
