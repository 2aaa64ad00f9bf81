"""Runs `rankprof timeline`, and checks its file against the rules of the Trace Event Format that Perfetto relies on."""

import collections
import json
from pathlib import Path

from rankprof.cli import main

FIELDS = {
    "M": {"name", "pid", "args"},
    "X": {"name", "cat", "pid", "tid", "ts", "dur"},
    "C": {"name", "pid", "ts", "args"},
    "s": {"name", "cat", "id", "pid", "tid", "ts"},
    "f": {"name", "cat", "id", "pid", "tid", "ts", "bp"},
}


def _ends_ns(event):
    start_ns = round(event["ts"] * 1000)
    return start_ns, start_ns + round(event.get("dur", 0) * 1000)


class Trace:
    def __init__(self, folder, *options):
        assert main(["timeline", str(folder), "-o", "timeline.json", *options]) == 0
        self.events = json.loads(Path("timeline.json").read_text())["traceEvents"]
        self.slices = [event for event in self.events if event["ph"] == "X"]
        self._by_thread = collections.defaultdict(list)
        for event in self.events:
            assert FIELDS[event["ph"]] <= event.keys(), event
            assert min(event.get("ts", 0), event.get("dur", 0)) >= 0, event
            assert event["ph"] != "C" or all(type(value) in (int, float) for value in event["args"].values())
        for event in self.slices:
            self._by_thread[event["tid"]].append(event)
        named = {(event["pid"], event["tid"]) for event in self.events if event["name"] == "thread_name"}
        assert named == {(event["pid"], event["tid"]) for event in self.slices}
        assert len(named) == len(self._by_thread)
        for events in self._by_thread.values():
            self._check_nesting(events)
        starts, ends = ({event["id"]: event for event in self.events if event["ph"] == phase} for phase in "sf")
        assert starts.keys() == ends.keys()
        assert all(starts[key]["ts"] <= ends[key]["ts"] for key in starts)
        self.arrows = [(self._holding(starts[key]), self._holding(ends[key])) for key in starts]

    @staticmethod
    def _check_nesting(events):
        open_until, latest_ns = [], 0
        for start_ns, end_ns in map(_ends_ns, events):
            open_until = [until for until in open_until if until > start_ns]
            assert start_ns >= latest_ns and all(end_ns <= until for until in open_until)
            open_until.append(end_ns)
            latest_ns = start_ns

    def _holding(self, point):
        at_ns = _ends_ns(point)[0]
        return [each for each in self._by_thread[point["tid"]] if _ends_ns(each)[0] <= at_ns <= _ends_ns(each)[1]][-1]
