"""A rank that alone waits for its workers is blamed only if its peers' workers have time to spare."""

import pytest
from campaign import report
from synthetic import write_ddp


def findings(wait_ms, own_idle, peers_idle, ahead=4):
    folder = write_ddp(
        "runs",
        extra=lambda rank, _: {"data": wait_ms * (rank == 1)},
        facts=lambda _: {"batches_ahead": ahead},
        loader_idle=lambda rank: own_idle if rank == 1 else peers_idle,
    )
    return report(folder)["findings"]


@pytest.mark.parametrize("peers_idle", [0, 0.1])
def test_a_rank_whose_workers_are_only_behind_is_not_blamed(peers_idle):
    (finding,) = findings(50, 0, peers_idle)
    assert (finding["kind"], finding["ranks"]) == ("data_loading", [])
    assert finding["slowdown"] == pytest.approx(1.5, rel=0.07)
    assert "Most of that is on rank 1." in " ".join(finding["evidence"])


@pytest.mark.parametrize(("own_idle", "peers_idle", "ahead"), [(0, 0.8, 4), (0.9, 0.9, 4), (0, 0, 0)])
def test_a_rank_is_blamed_for_slower_workers_or_for_its_own_work(own_idle, peers_idle, ahead):
    (finding,) = findings(50, own_idle, peers_idle, ahead)
    assert (finding["kind"], finding["ranks"], finding.get("is_upper_bound")) == ("data_loading", [1], None)
    assert finding["slowdown"] == pytest.approx(1.5, rel=0.02)


@pytest.mark.parametrize(("loading", "blamed"), [({1}, [1]), ({1, 3}, [])])
def test_ranks_that_load_nothing_are_not_compared(loading, blamed):
    extra, facts = lambda rank, _: {"data": 50 * (rank == 1)}, lambda rank: {"batches_ahead": 4 * (rank in loading)}
    (finding,) = report(write_ddp("runs", extra=extra, facts=facts, loader_idle=lambda _: 0))["findings"]
    assert (finding["kind"], finding["ranks"]) == ("data_loading", blamed)


def test_a_rank_whose_workers_are_as_slow_but_ahead_is_named_too():
    extra, facts = lambda rank, _: {"data": 50 * (rank == 1)}, lambda _: {"batches_ahead": 4}
    folder = write_ddp("runs", extra=extra, facts=facts, loader_idle=lambda rank: 0.8 * (rank in (0, 3)))
    assert [(each["kind"], each["ranks"]) for each in report(folder)["findings"]] == [("data_loading", [1, 2])]


@pytest.mark.parametrize(("idle", "slowdown"), [(0.2, 1.25), (0.6, 1.5), (0, 1.5)])
def test_no_fix_gains_more_than_the_workers_can_feed(idle, slowdown):
    extra, facts = lambda rank, _: {"forward": 50 * (rank == 1)}, lambda _: {"batches_ahead": 4}
    (finding,) = report(write_ddp("runs", extra=extra, facts=facts, loader_idle=lambda _: idle))["findings"]
    assert (finding["kind"], finding["slowdown"]) == ("slow_rank", pytest.approx(slowdown, rel=0.02))
    assert ("workers set the pace" in " ".join(finding["evidence"])) == (slowdown < 1.5)


def test_the_gain_from_one_ranks_workers_ends_at_the_pace_of_its_peers():
    by_ranks = {tuple(each["ranks"]): each for each in findings(100, 0, 0.25)}
    assert set(by_ranks) == {(1,), ()}
    assert by_ranks[1,]["slowdown"] == pytest.approx(200 / 150, rel=0.01) and by_ranks[1,]["is_upper_bound"]


@pytest.mark.parametrize(("ahead", "named"), [(2, False), (0, True)])
def test_where_all_ranks_wait_the_longest_is_blamed_only_if_it_has_no_workers(ahead, named):
    extra = lambda rank, _: {"data": 25 if rank else 40}  # noqa: E731
    result = report(write_ddp("runs", 2, 30, extra, facts=lambda _: {"batches_ahead": ahead}))
    found = [(each["kind"], each["ranks"]) for each in result["findings"]]
    assert (("data_loading", [0]) in found) == named
    assert named or found == [("data_loading", [])]


def test_a_rank_that_adds_little_to_the_wait_of_all_gets_no_finding_of_its_own():
    extra = lambda rank, _: {"data": 100 + 16 * (rank == 1)}  # noqa: E731
    (finding,) = report(write_ddp("runs", extra=extra))["findings"]
    assert (finding["kind"], finding["ranks"]) == ("data_loading", [])
    assert finding["slowdown"] == pytest.approx(216 / 98, rel=0.01)


def test_findings_are_ranked_by_the_gain_that_the_workers_allow():
    def extra(rank, _):
        return {"forward": 100 * (rank == 1), "data": 50}

    folder = write_ddp("runs", extra=extra, facts=lambda _: {"batches_ahead": 4}, loader_idle=lambda _: 0.1)
    assert [each["kind"] for each in report(folder)["findings"]] == ["data_loading", "slow_rank"]
