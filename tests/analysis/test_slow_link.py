import campaign
import pytest
from records import row, write_rank

from rankprof.schema import FORWARD, PART, RECV, SEND, TRANSFER, WAIT, Detail, Fact, Group, Iteration

MS = 10**6
RING = Group("0", (0, 1, 2, 3))


def lines_of(rank, unaligned):
    """The link from 3 to 0 takes 12 ms, and the others 4. Ranks 1 and 2 come early, so their batches last 12 ms too."""
    yield Fact("clock", {"id": "one host", "origin_ns": 0})
    issued_ns = (20 if rank in (1, 2) else 28) * MS
    for number in range(14):
        host_ns = (10 if number in unaligned else 39) * MS  # a host that runs ahead says nothing of its device's clock
        yield Iteration("train", number, number * 40 * MS, host_ns, 40 * MS, 0, 1, 1, 1)
        batch = {"transfer": 0, "group": RING, "sequence": number, "size_bytes": 10**6}
        rows = [
            row(TRANSFER, None, issued_ns, 12 * MS, SEND, peer=(rank + 1) % 4, **batch),
            row(TRANSFER, None, issued_ns, 12 * MS, RECV, peer=(rank - 1) % 4, **batch),
            row(WAIT, None, issued_ns, 12 * MS, transfer=0),
            row(PART, None, 0, 40 * MS, FORWARD),
        ]
        yield Detail("train", number, rows, stream=0)


@pytest.mark.parametrize("unaligned", [(), (0, 2, 5, 9, 12)])
def test_iterations_whose_clocks_cannot_be_aligned_do_not_hide_a_slow_link(unaligned):
    for rank in RING.ranks:
        path = write_rank("runs", lines_of(rank, unaligned), rank=rank, world_size=4)
    finding = campaign.report(path.parent)["findings"][0]
    assert (finding["kind"], finding["ranks"]) == ("slow_link", [3, 0])
