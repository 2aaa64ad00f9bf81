import json
import time
from pathlib import Path

import pytest
import torch
from harness import ON_CPU, median, planted, timing, torchrun
from torch.utils.checkpoint import checkpoint

import rankprof
from rankprof.hooks.rings.schedule import Communicate, Compute, Wait, plan

Q, KV, EARLIER = object(), object(), object()
q, kv, block = Communicate("q", [Q]), Communicate("kv", [KV]), Compute((0, 1))


@pytest.mark.parametrize(
    ("events", "parts"),
    [
        ([], ()),
        ([block, block], (((), 2),)),
        ([q, kv, block, block, Wait(Q), Wait(KV)], ((("q", "kv"), 2),)),
        ([kv, block, q], ((("kv",), 1), (("q",), 0))),
        ([kv, Wait(KV), block], ((("kv",), 0), ((), 1))),
        ([kv, Wait(EARLIER), block], ((("kv",), 1),)),
        ([q, kv, Wait(Q), block], ((("q", "kv"), 1),)),
        ([block, kv, block, Wait(None), block], (((), 1), (("kv",), 1), ((), 1))),
    ],
)
def test_a_part_is_payloads_sent_together_and_the_blocks_computed_meanwhile(events, parts):
    assert plan(events).parts == parts


def test_a_schedule_counts_payloads_and_invents_no_block():
    assert plan([kv, q, kv, Compute(None), block])[:2] == ((("kv", 2), ("q", 1)), ((0, 1),))


@timing
def test_markers_round_what_we_cannot_see_give_the_wait_and_no_comm(capsys):
    with rankprof.profile("runs"):
        for _ in rankprof.iterate(range(7)):
            with rankprof.ring_pass() as ring:
                with ring.step() as step:
                    with step.communicate("kv"):
                        pass
                    with step.wait():
                        time.sleep(0.02)
                time.sleep(0.01)
    run = rankprof.load("runs")
    assert [median(run, "ring_steps", name) for name in ("wait_ms", "total_ms")] == [
        planted(20, "cpu"),
        planted(30, "cpu"),
    ]
    assert set(run.table("ring_steps")["comm_ms"] + run.table("ring_steps")["compute_ms"]) == {None}
    assert "held no send or receive" in capsys.readouterr().err


def test_recomputed_passes_get_a_file_of_their_own():
    def attend(x):
        with rankprof.ring_pass() as ring, ring.step() as step, step.compute((0, 0)):
            return x.sin()

    with rankprof.profile("runs", warmup=0), rankprof.iteration():
        checkpoint(attend, torch.ones(1, requires_grad=True), use_reentrant=True).backward()
    assert rankprof.load("runs").table("ring_steps")["recomputed"] == [False, True]
    assert "rank_0_fwd" in json.loads(Path("runs/rankprof-latest/ring_attention_profile_recomputed.json").read_text())


def test_ring_can_be_turned_off():
    with rankprof.profile("runs", ring=False), rankprof.iteration(), rankprof.ring_pass() as ring, ring.step():
        pass
    assert rankprof.load("runs").table("ring_steps")["step"] == []


@timing
def test_gloo_works_behave_as_without_us_after_the_profile_and_when_never_matched():
    job = torchrun(
        2,
        """
        import datetime, threading, time, planted, torch, torch.distributed as dist, rankprof
        planted.start()
        rank, value = dist.get_rank(), torch.tensor([float(dist.get_rank())])
        brief = dist.new_group(timeout=datetime.timedelta(seconds=2))
        dist.barrier()
        with rankprof.profile("slow"), rankprof.iteration(), rankprof.ring_pass() as ring, ring.step():
            # The group's timeout runs from the job's wait, and not from the issue.
            time.sleep(2.5 * (rank == 1))
            work = (dist.isend if rank else dist.irecv)(value, 1 - rank, brief)
            time.sleep(2.6 * (rank == 0))
            work.wait()
        threads = sorted(thread.name for thread in threading.enumerate())
        with rankprof.profile("late"), rankprof.iteration(), rankprof.ring_pass() as ring, ring.step():
            work = (dist.irecv if rank else dist.isend)(value.add_(1), 1 - rank)
        planted.tell(waited=work.wait(), is_work=isinstance(work, dist.Work), value=value.item(), threads=threads)
        dist.barrier()
        with rankprof.profile("unmatched"), rankprof.iteration(), rankprof.ring_pass() as ring, ring.step():
            work = dist.irecv(value, 1 - rank)
            dist.barrier()
            try:
                work.wait(datetime.timedelta(milliseconds=50))
            except RuntimeError as error:
                planted.tell(error=str(error))
        dist.barrier()
        """,
        env=ON_CPU,
    )
    for facts in job.facts.values():
        assert (facts["waited"], facts["is_work"], facts["value"], facts["threads"]) == (True, True, 2, ["MainThread"])
        assert "Timed out waiting 50ms" in facts["error"]
