import campaign
import pytest
from records import row, write_rank

from rankprof.schema import BACKWARD, PART, TRANSFER, WAIT, Detail, Group, Iteration

MS = 10**6
GROUP = Group("0", (0, 1))
LAYERS = 4


def time_ms(layer_ms, wire_ms):
    """Each layer's gradients are reduced as soon as they are there, one after another."""
    return max(layer_ms + LAYERS * wire_ms, LAYERS * layer_ms + wire_ms)


def lines_of(layer_ms, slowest_ms, wire_ms):
    """The job waits only for the last reduction, so only that one's end is seen."""
    total_ns, last_ns = time_ms(slowest_ms, wire_ms) * MS, LAYERS * layer_ms * MS
    for number in range(12):
        yield Iteration("train", number, number * total_ns, total_ns, total_ns, 0, 1, 1, 1)
        rows = [
            row(
                *(TRANSFER, None, (layer + 1) * layer_ms * MS, total_ns - last_ns if layer == LAYERS - 1 else None),
                "all_reduce",
                **{"transfer": layer, "group": GROUP, "sequence": number * LAYERS + layer, "size_bytes": 10**7},
            )
            for layer in range(LAYERS)
        ]
        rows += [
            row(WAIT, None, last_ns, total_ns - last_ns, transfer=LAYERS - 1),
            row(PART, None, 0, total_ns, BACKWARD),
        ]
        yield Detail("train", number, rows, stream=0)


@pytest.mark.parametrize("wire_ms", [5, 14, 18, 24])
def test_transfers_whose_ends_are_not_seen_limit_the_gain_from_fixing_a_slow_rank(wire_ms):
    for rank, layer_ms in enumerate((10, 20)):
        path = write_rank("runs", lines_of(layer_ms, 20, wire_ms), rank=rank, world_size=2)
    (found,) = (each for each in campaign.report(path.parent)["findings"] if each["kind"] == "slow_rank")
    assert found["slowdown"] == pytest.approx(time_ms(20, wire_ms) / time_ms(10, wire_ms), rel=0.01)
