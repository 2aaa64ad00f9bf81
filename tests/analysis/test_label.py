import pytest
from records import export, write_rank, write_run

import rankprof
from rankprof.schema import TOKENS_SEEN, Fact, Iteration


def run_of(world_size, sizes, recomputation=False, compiled=False):
    layout = Fact("layout", {"sizes": sizes, "recomputation": recomputation, "sources": ["a framework"]})
    for rank in range(world_size):
        write_rank("runs", [layout, Fact("model", {"compile": compiled})], rank=rank, world_size=world_size)
    return rankprof.load("runs")


@pytest.mark.parametrize(
    ("world_size", "sizes", "options", "config"),
    [
        (4, {}, {}, "world4"),
        (4, {}, {"recomputation": True}, "world4"),
        (1, {}, {"recomputation": True}, "dp1-tp1-pp1-cp1-RC"),
        (4, {"dp": 2}, {}, "world4"),
        (4, {"tp": 3}, {}, "world4"),
        (4, {"pp": 2}, {}, "world4"),
        (4, {"pp": 2, "tp": 2}, {"compiled": True}, "dp1-tp2-pp2-cp1"),
        (8, {"dp": 4, "tp": 2, "ep": 2, "pp": 1, "cp": 1}, {}, "dp2-tp2-ep2-pp1-cp1-noRC"),
        (2, {"dp": 2, "tp": 1, "ep": 1, "pp": 1, "cp": 1}, {}, "dp2-tp1-ep1-pp1-cp1-noRC"),
        (4, {"dp": 2, "tp": 2, "ep": 4, "pp": 1, "cp": 1}, {}, "dp2-tp2-ep4-pp1-cp1-noRC"),
    ],
)
def test_a_record_with_no_transfers_is_labelled_only_by_what_its_framework_said(world_size, sizes, options, config):
    assert run_of(world_size, sizes, **options).config == config


@pytest.mark.parametrize(
    ("label", "fits"),
    [
        *[
            (label, True)
            for label in ("baseline", "dp2-fsdp2", "tp2", "dp4-ep10", "dp2-tp2-ep4-pp1-cp1-RC", "dp1-tp2-ep2-pp1-cp1")
        ],
        *[(label, False) for label in ("tp3", "DP2", "dp1-tp8-pp2", "dp2-tp2-ep3-pp1-cp1-RC", "dp1-tp1-pp8")],
    ],
)
def test_a_label_that_cannot_fit_four_ranks_gets_a_note(label, fits, capsys):
    assert export(write_run("runs", [[1, 2]] * 4, config=label)) == 0
    assert (f"The label {label} contradicts the job: it takes " not in capsys.readouterr().err) == fits


def tokens_per_s(tokens_of, layout=True, config=None, flags=0, ranks=range(8)):
    """Eight ranks as dp2 tp2 pp2. An iteration takes a second on the slowest."""
    for rank in ranks:
        place = {"tp": rank % 2, "dp": rank // 2 % 2, "pp": rank // 4}
        ns = 10**9 - rank
        lines = [Iteration("train", number, 0, ns, ns, flags, tokens=tokens_of(**place)) for number in range(2)]
        lines += [Fact("layout", {"sizes": dict.fromkeys(place, 2), "coordinates": place})] * layout
        write_rank("runs", lines, rank=rank, world_size=8, config=config)
    return rankprof.load("runs").throughput["train"]["tokens_per_s"]


@pytest.mark.parametrize("options", [{}, {"layout": False, "config": "dp2-tp2-pp2-cp1-noRC"}], ids=["found", "given"])
@pytest.mark.parametrize(
    "tokens_of",
    [
        lambda tp, dp, pp: 100 + 50 * dp,
        lambda tp, dp, pp: None if pp else 100 + 50 * dp,
        lambda tp, dp, pp: 100 + 50 * dp if pp and not tp else None,
    ],
    ids=["every rank counts", "the first stage counts", "one rank of the last stage counts"],
)
def test_each_token_is_counted_once(tokens_of, options):
    assert tokens_per_s(tokens_of, **options) == 250


@pytest.mark.parametrize("options", [{"flags": TOKENS_SEEN}, {}, {"config": "dp1-tp8-pp2"}])
def test_there_is_no_rate_while_it_is_unknown_which_ranks_share_tokens(options):
    assert tokens_per_s(lambda **_: 100, layout=False, **options) is None


def test_there_is_no_rate_without_every_rank():
    with pytest.warns(UserWarning, match="no record"):
        assert tokens_per_s(lambda **_: 100, ranks=range(4)) is None
