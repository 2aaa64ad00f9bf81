"""The shorter way through an iteration must record what the general way does."""

import contextlib
import gc
import random
import threading

import pytest
import torch
import torch.utils.checkpoint
from harness import ON_CPU, rows, timing, torchrun
from torch import nn
from torch.utils.data import DataLoader

import rankprof
from rankprof import lifecycle
from rankprof.hooks import cruise, sampling, spans, timeline
from rankprof.hooks.comms.dispatcher import can_tap
from rankprof.hooks.devices.cpu import Cpu

X = torch.ones(2, 3, dtype=torch.int64)


class Script:
    """Seeded training with seeded surprises, on a clock that moves only in its work."""

    def __init__(self, seed):
        self.random, self.now_ns, self.positions = random.Random(seed), 0, []
        self.cruised, script = 0, self  # pieces of work

        class Batches(torch.utils.data.IterableDataset):
            def __iter__(self):
                while True:
                    script.work()
                    yield X

        class Model(nn.Embedding):
            def forward(self, input_ids, inside=script.work):
                inside()
                output = super().forward(input_ids)
                if output.requires_grad:
                    output.register_hook(lambda _: script.work())
                return output

        class Criterion(nn.Module):
            def forward(self, output):
                script.work()
                return output.sum()

        class Sgd(torch.optim.SGD):
            def step(self, closure=None):
                script.work()
                return None if closure is None else closure()

        self.model, self.teacher, self.criterion = Model(2, 2), Model(2, 2).requires_grad_(False), Criterion()
        self.optimizers = [Sgd(self.model.parameters(), lr=0.01) for _ in range(2)]
        self.loaders = [iter(DataLoader(Batches(), batch_size=None)) for _ in range(3)]

    def work(self):
        self.now_ns += self.random.randrange(11, 90) * 10**6
        session = lifecycle.state.session
        self.positions.append(session._pulse._position(names=1)[2:])
        self.cruised += session._cruise.thread is not None

    def pass_through(self, inside=None):
        self.model(X, inside or self.work).sum().backward()

    def evaluate(self):
        with torch.no_grad():
            for _ in range(2):
                self.model.eval()(next(self.loaders[2]))
        self.model.train()

    def score(self):
        with rankprof.iteration("score"):
            self.model(X)

    def span(self):
        with rankprof.span("aside"):
            self.work()

    def fail(self):
        with contextlib.suppress(ZeroDivisionError):
            self.random.choice([self.pass_through, self.optimizers[0].step])(lambda: 1 / 0)

    def on_a_thread(self):
        thread = threading.Thread(target=self.random.choice([self.pass_through, self.score, self.span]))
        thread.start()
        thread.join()

    def surprise(self):
        if self.random.random() < 0.06:
            surprises = [
                *(self.work, self.pass_through, self.evaluate, self.score, self.span, self.fail, self.on_a_thread),
                *(optimizer.step for optimizer in self.optimizers),
                lambda: next(self.loaders[0]),
                lambda: self.criterion(X),
                lambda: self.optimizers[1].step(self.pass_through),
                lambda: next(self.loaders[1]),
                lambda: self.teacher(X),
                lambda: self.pass_through(self.span),
                lambda: self.pass_through(self.score),
                lambda: self.pass_through(gc.collect),
                lambda: rankprof.count(tokens=7),
                lambda: torch.save(1, "saved"),
                lambda: torch.utils.checkpoint.checkpoint(self.model, X, use_reentrant=False).exp().sum().backward(),
            ]
            self.random.choice(surprises)()

    def train(self):
        for _ in range(200):
            self.surprise()
            batch = next(self.loaders[0])
            self.surprise()
            loss = self.criterion(self.model(batch))
            self.surprise()
            loss.backward()
            self.surprise()
            self.optimizers[0].step()


def recorded(seed, monkeypatch):
    script = Script(seed)
    for module in (timeline, spans, cruise):
        monkeypatch.setattr(module, "perf_counter_ns", lambda: script.now_ns)
    with rankprof.profile("runs"):
        lifecycle.state.session.recorder.origin_ns = 0
        script.train()
    run = rankprof.load("runs")
    return (rows(run, "iterations"), rows(run, "spans"), rows(run, "modules"), script.positions), script.cruised


@pytest.mark.parametrize("seed", range(8))
def test_both_ways_give_the_same_record_and_the_same_heartbeats(seed, monkeypatch):
    monkeypatch.setattr(sampling, "ALWAYS_DETAILED", 2)
    monkeypatch.setattr(cruise, "_MAX_HOLD", 0)
    shorter, cruised = recorded(seed, monkeypatch)
    assert cruised > 100
    monkeypatch.setattr(cruise.Cruise, "take_off", lambda _: None)
    assert (shorter, 0) == recorded(seed, monkeypatch)


def train_for(count, each=lambda number: None):
    """Returns the iterations whose backward was cruised."""
    model, cruised = nn.Linear(2, 2), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    model.bias.register_hook(lambda _: cruised.append(lifecycle.state.session._cruise.thread is not None))
    with rankprof.profile("runs"):
        for number, batch in enumerate(DataLoader(torch.ones(count, 2))):
            each(number)
            model(batch).sum().backward()
            optimizer.step()
    return {number for number in range(count) if cruised[number]}


@timing
def test_a_peak_in_a_cruise_is_found_in_its_own_iteration():
    peak_bytes, resident_bytes = Cpu().memory()[:2]
    cruised = train_for(70, lambda number: b"x" * (number == 60) * (peak_bytes - resident_bytes + (64 << 20)))
    run = rankprof.load("runs")
    assert run.table("peaks")["iteration"] == [60]
    assert 60 in cruised or torch.__version__ < "2.3"  # there every step lands it
    assert run.table("memory")["peak_bytes"][60] > peak_bytes + (32 << 20) > run.table("memory")["peak_bytes"][59]


def test_a_job_that_lands_in_every_iteration_seldom_takes_off(monkeypatch):
    landings, land = [], cruise.Cruise.land
    monkeypatch.setattr(cruise.Cruise, "land", lambda own: (landings.append(own.thread), land(own)))
    train_for(1000, lambda _: rankprof.count(tokens=1))
    assert 0 < len(list(filter(None, landings))) < 20
    assert rankprof.load("runs").table("iterations")["tokens"] == [1] * 1000


@timing
def test_ranks_count_collectives_alike_whether_they_cruise_or_not():
    general, cruising = torchrun(2, "cruise.py", env=ON_CPU).facts.values()
    assert general["issued"] == cruising["issued"]
    assert (general["cruised"], general["lingered"]) == (0, 0)
    if can_tap():
        assert cruising["cruised"] > cruising["lingered"] > 20
    run = rankprof.load("runs")
    assert (run.status, len(rows(run, "iterations", finished=True))) == ("finished", 2 * 100)
