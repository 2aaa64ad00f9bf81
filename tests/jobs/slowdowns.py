"""Slowdowns that all ranks share, and healthy jobs that look like them. It is given a JSON list of cases.

Each case gets a profile of its own, named after it, unless `RANKPROF` is set. A line marked `# culprit` is the one to
name. A case's `size` scales its fault, and a `cured` case runs without it. A case with several `tries` runs again if
the machine's hypervisor took its cores away meanwhile.
"""

import contextlib
import gc
import itertools
import json
import os
import queue
import random
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import planted
import psutil
import stopwatch
import torch
import torch.distributed as dist
from torch.distributed.nn.functional import all_to_all_single
from torch.nn.parallel import DistributedDataParallel

import rankprof

MOST_STOLEN_S = 0.06


class Case(NamedTuple):
    name: str
    fault: str
    size: float = 1
    cured: bool = False
    iterations: int = 30
    rank: int = 1
    tries: int = 1
    time_scale: float = 1  # of the device's work, the host's spinning and `own_loader`'s wait

    def ms(self, ms):
        return 0 if self.cured else ms * self.size


def spin(ms):
    end = time.perf_counter() + ms * planted.time_scale / 1e3
    while time.perf_counter() < end:
        pass


def replicated(module=None):
    model = DistributedDataParallel((module or planted.Block(10, 20)).to(device))
    return model, torch.optim.SGD(model.parameters(), lr=0.01)


def batches(case):
    rows = torch.ones(case.iterations, 4, 16)
    return (batch.to(device) for batch in torch.utils.data.DataLoader(rows, batch_size=None))


def update(loss, optimizer):
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    close(loss)


def close(loss):
    loss.item()
    clock.end()


def train(case, module=None, after=lambda index: None):
    model, optimizer = replicated(module)
    for index, batch in enumerate(batches(case)):
        update(model(batch).sum(), optimizer)
        after(index)


def host_bound(case):
    class Matcher(planted.Block):
        def forward(self, x):
            for _ in range(20):
                end = time.perf_counter() + case.ms(1.5) * planted.time_scale / 1e3
                while time.perf_counter() < end: pass  # culprit  # noqa: E701  # fmt: skip
                planted.work(0.1)
            return super().forward(x)

    train(case, Matcher(5, 20))


def prepares_unevenly(case):
    """Each iteration waits for whichever rank takes longest."""
    chance = random.Random(rank)

    class Matcher(planted.Block):
        def forward(self, x):
            time.sleep(case.ms(min(100, 12 * chance.lognormvariate(0, 1))) / 1e3)  # culprit
            return super().forward(x)

    train(case, Matcher(10, 20))


def busy_and_pauses(case):
    """The pauses cost more than the line that is always slow."""

    class Matcher(planted.Block):
        def forward(self, x):
            time.sleep(case.ms(20) / 1e3)  # culprit
            return super().forward(x)

    train(case, Matcher(10, 20), after=lambda index: time.sleep(0.35 * (index % 10 == 5)))


def reduces_now_and_then(case, is_due=lambda index: index % 3 == 0):
    buffer = torch.zeros(1 + round(case.ms(30) * 250_000), device=device)

    def after(index):
        if is_due(index):
            dist.all_reduce(buffer)  # culprit

    train(case, after=after)


def reduces_each_gradient(case):
    """Its gradients are of many sizes."""
    gradients = [torch.zeros(1 + number, device=device) for number in range(30)]
    statistics = torch.zeros(500_000, device=device)

    def after(index):
        dist.all_reduce(statistics)
        for gradient in gradients:
            dist.all_reduce(gradient)  # culprit

    train(case, after=after)


def reduces_more_later(case):
    reduces_now_and_then(case, lambda index: index >= 60)


def hidden_work(case):
    """The host works for as long as in `host_bound`, but only after it has queued more than that."""

    class Hiding(planted.Block):
        def forward(self, x):
            x = super().forward(x)
            spin(case.ms(25))
            return x

    train(case, Hiding(40, 20))


def computes_outside_the_model(case):
    """The device works out a loss for 8 ms, and an average of the weights for 12."""
    model, optimizer = replicated()
    for batch in batches(case):
        output = model(batch)
        planted.work(8)
        output.sum().backward()
        optimizer.step()
        planted.work(12)
        close(output.sum())


def slow_backward_hook(case):
    def inspect_gradient(gradient):
        time.sleep(case.ms(25) / 1e3)  # culprit

    class Hooked(planted.Block):
        def forward(self, x):
            x = super().forward(x)
            x.register_hook(inspect_gradient)
            return x

    train(case, Hooked(1, 30))


def waits_for_lock(case):
    def after(index):
        threading.Event().wait(case.ms(20) / 1e3)  # culprit

    train(case, after=after)


def reads_back(case):
    class Checked(planted.Block):
        def forward(self, x):
            spin(2 * case.size)
            x = super().forward(x)
            if not case.cured:
                x.sum().item()  # culprit
            return x

    train(case, torch.nn.Sequential(*(Checked(2.5 * case.size, 1) for _ in range(12))))


def waits_in_each_layer(case, wait):
    """The device idles while the host spins, but only after a wait. `wait` gets a layer's output and its number."""

    class Waiting(planted.Block):
        def forward(self, x):
            spin(1.5)
            x = super().forward(x)
            if not case.cured:
                wait(x, layers.index(self))
            return x

    layers = [Waiting(2, 0.2) for _ in range(12)]
    train(case, torch.nn.Sequential(*layers))


def reads_at_times(case, is_due):
    """`is_due` gets the iteration and the layer."""
    waits_in_each_layer(case, lambda x, layer: is_due(len(clock), layer) and x.sum().item())  # culprit


def reads_later(case):
    reads_at_times(case, lambda number, _: number >= case.iterations // 2)


def reads_for_a_while(case):
    reads_at_times(case, lambda number, _: 15 <= number < 40)


def reads_now_and_then(case):
    reads_at_times(case, lambda number, _: number % 4 == 0)


def reads_ever_more(case):
    reads_at_times(case, lambda number, layer: layer < 12 * number / case.iterations)


def reads_on_one_rank(case):
    reads_at_times(case, lambda *_: rank == case.rank)


def tests_a_tensor(case):
    """The host takes longer than the device, so removing the read gains only the device's time."""

    class Checked(planted.Block):
        def forward(self, x):
            x = super().forward(x)
            if not case.cured and x.sum() != x.sum():  # culprit
                return x
            spin(5 * case.size)
            return x

    train(case, torch.nn.Sequential(*(Checked(4 * case.size, 4) for _ in range(6))))


def times_its_layers(case):
    class Timed(planted.Block):
        def forward(self, x):
            x = super().forward(x)
            if not case.cured:
                planted.accelerator.synchronize()  # culprit
            spin(3 * case.size)
            return x

    train(case, torch.nn.Sequential(*(Timed(3.5 * case.size, 4) for _ in range(6))))


def sleeps_behind_its_work_on_one_rank(case):
    """The device hides the sleep, and is then idle while the host spins."""
    waits_in_each_layer(case, lambda *_: time.sleep(0.002 * case.time_scale * (rank == case.rank)))  # culprit


def meets_in_each_layer(case):
    waits_in_each_layer(case, lambda *_: dist.barrier())  # culprit


def copies_in_each_layer(case):
    waits_in_each_layer(case, lambda *_: torch.ones(4).to(device))  # culprit


def builds_a_mask(case):
    """The call is named like a copy to the device, and the device is still busy when it begins."""
    rows = [[1.0] * 250] * 250
    waits_in_each_layer(case, lambda *_: torch.tensor(rows))  # culprit


def masks_with_numpy(case):
    values = np.random.default_rng(0).random(1_000_000)
    waits_in_each_layer(case, lambda *_: np.where(values > 0.5, values, 0))  # culprit


def waits_unevenly(case):
    """The ranks take turns at the longer wait, so the job loses half as much again as any one of them."""

    def after(index):
        time.sleep(case.ms(30 if (index + rank) % 2 else 10) / 1e3)  # culprit

    train(case, after=after)


def recompiles(case):
    torch._dynamo.reset()
    torch._dynamo.config.cache_size_limit = 1000
    loss_of = torch.compile(lambda x: x.square().mean(), backend="eager", dynamic=case.cured)  # culprit
    model, optimizer = replicated()
    for index, batch in enumerate(batches(case)):
        update(loss_of(model(batch.repeat(2 + index // max(1, round(2 / case.size)), 1))), optimizer)


def no_sync_missing(case, first=0):
    module = planted.Block(2, 4)
    module.table = torch.nn.Parameter(torch.zeros(round(case.size * 2**21)))
    module.register_forward_hook(lambda owner, _, out: out + owner.table[0])
    model, optimizer = replicated(module)
    for batch in batches(case):
        for micro in range(4):
            with model.no_sync() if (case.cured or len(clock) < first) and micro < 3 else contextlib.nullcontext():
                loss = model(batch).sum()
                loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        close(loss)


def no_sync_missing_later(case):
    no_sync_missing(case._replace(size=4), case.iterations // 2)


def scatters_each_microbatch(case):
    """Its parameters stay gathered in between."""
    from torch.distributed.fsdp import fully_shard

    model = planted.Block(4, 8)
    model.table = torch.nn.Parameter(torch.zeros(round(case.size * 2**22)))
    model.register_forward_hook(lambda owner, _, out: out + owner.table[0])
    optimizer = torch.optim.SGD(fully_shard(model.to(device)).parameters(), lr=0.01)
    for batch in batches(case):
        for micro in range(4):
            model.set_reshard_after_backward(micro == 3)
            model.set_requires_gradient_sync(micro == 3 or not case.cured)
            loss = model(batch).sum()
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        close(loss)


def epoch_start(case):
    class SlowToStart(torch.utils.data.IterableDataset):
        def __iter__(self):
            time.sleep(case.ms(300) / 1e3)  # culprit
            return iter(torch.ones(10, 4, 16))

    model, optimizer = replicated()
    loader = torch.utils.data.DataLoader(SlowToStart(), batch_size=None)
    for _ in range(case.iterations // 10):
        for batch in loader:
            update(model(batch.to(device)).sum(), optimizer)


def drift(case):
    def summarise(index):
        end = time.perf_counter() + case.ms(30) / 1e3 * index / case.iterations
        while time.perf_counter() < end: pass  # culprit  # noqa: E701  # fmt: skip

    train(case, after=summarise)


def turns_slow(case):
    """Every device takes longer from halfway on."""
    block = planted.Block(10, 20)

    def after(index):
        block.times_ms = 10, 20 + case.ms(20) * (index + 1 >= case.iterations // 2)

    train(case, block, after)


def hot_expert(case, skew=lambda number: 0.5, hot=None):
    tokens = 1200

    class Experts(planted.Block):
        def forward(self, x):
            fullest = case.rank if hot is None else hot(len(clock))
            cold = round(tokens / world * (1 - case.ms(skew(len(clock)))))
            sent = [tokens - cold * (world - 1) if peer == fullest else cold for peer in range(world)]
            received = [sent[rank]] * world
            mine = all_to_all_single(x.new_empty(sum(received), 16), self.linear(x), received, sent)
            mine = planted._Work.apply(mine, len(mine) / 120, len(mine) / 60)
            return all_to_all_single(x.new_empty(tokens, 16), mine, sent, received)

    model, optimizer = replicated(torch.nn.Sequential(torch.nn.Identity(), Experts(0, 0)))
    for batch in batches(case):
        update(model(batch.repeat(tokens // 4, 1)).sum(), optimizer)


def router_varies(case):
    hot_expert(case, hot=lambda number: random.Random(number).randrange(world))


def router_learns(case):
    hot_expert(case, lambda number: 0.6 * (number < 40))


def router_collapses(case):
    hot_expert(case, lambda number: 0.6 * (number >= 90))


def router_overloads_now_and_then(case):
    hot_expert(case, lambda number: 0.9 * (number % 5 == 0))


def batches_vary_in_size(case):
    """Rank 1 happens to get the largest."""

    class Varying(planted.Block):
        def forward(self, x):
            mib = 8 + 20 * (len(clock) == 6 + rank) + 120 * (len(clock) == 15 and rank == 1)
            return (super().forward(x).sum() * torch.ones(mib << 18, device=device)).sum()

    train(case, Varying(2, 4))


def tidies_up(case):
    def after(index):
        if not case.cured:
            gc.collect()  # culprit
            planted.accelerator and planted.accelerator.empty_cache()

    train(case, after=after)


def slow_logger(case):
    def send_metrics(index):
        time.sleep(case.ms(20) / 1e3 * (rank == case.rank))  # culprit

    train(case, after=send_metrics)


def rare_pause(case):
    def upload(index):
        time.sleep(case.ms(300) / 1e3 * (index % 10 == 5))  # culprit

    train(case, after=upload)


def own_loader(case):
    def get_batch():
        time.sleep(case.ms(30) * planted.time_scale / 1e3)  # culprit
        return torch.ones(4, 16).to(device)

    model, optimizer = replicated()
    for _ in range(case.iterations):
        update(model(get_batch()).sum(), optimizer)


def own_prefetcher(case):
    """Every rank's thread is too slow, but only once the batches that it made during a long start are used up."""
    ready = queue.Queue(4)

    def fill():
        time.sleep(0.012 * (rank == case.rank))
        for _ in range(case.iterations):
            time.sleep(case.ms(60) / 1e3)
            ready.put(torch.ones(4, 16))

    model, optimizer = replicated()
    threading.Thread(target=fill, daemon=True).start()
    time.sleep(0.1)
    for _ in range(case.iterations):
        batch = ready.get()  # culprit
        update(model(batch.to(device)).sum(), optimizer)


def fetches_ahead(case, by):
    """Every rank's batches take 60 ms, or only one rank's if `size` is 0. That rank's first batch is also late."""

    class Rows(torch.utils.data.Dataset):
        def __len__(self):
            return case.iterations

        def __getitem__(self, index):
            is_last = rank == case.rank
            time.sleep((0.06 if case.size or is_last else 0.01) + 0.05 * (is_last and index == 3))
            return torch.ones(4, 16)

    model, optimizer = replicated()
    for batch in by(Rows()):
        update(model(batch.to(device)).sum(), optimizer)


def workers_fetch_ahead(case):
    fetches_ahead(case, lambda rows: torch.utils.data.DataLoader(rows, batch_size=None, num_workers=1))


def a_thread_fetches_ahead(case):
    def from_a_thread(rows):
        ready = queue.Queue(4)
        threading.Thread(target=lambda: [ready.put(rows[index]) for index in range(len(rows))], daemon=True).start()
        for _ in range(len(rows)):
            yield ready.get()

    fetches_ahead(case, from_a_thread)


def an_executor_fetches_ahead(case):
    def from_an_executor(rows):
        with ThreadPoolExecutor(1) as executor:
            futures = [executor.submit(rows.__getitem__, index) for index in range(4)]
            for index in range(4, len(rows) + 4):
                futures.append(executor.submit(rows.__getitem__, index))
                yield futures.pop(0).result()

    fetches_ahead(case, from_an_executor)


def logs_in_turns(case):
    """Every rank's logging thread is too slow, and each is the furthest behind for a part of the run."""
    pending, turn = queue.Queue(2), case.iterations // world

    def send():
        for index in range(case.iterations):
            pending.get()
            time.sleep(case.ms(60 + 50 * (index == rank * turn) * (1 + rank)) / 1e3)

    threading.Thread(target=send, daemon=True).start()
    train(case, after=lambda index: pending.put(index))  # culprit


def writes_in_turns(case):
    """Each rank blocks in a stretch of its own. The first stretch gets most of the detail."""

    def after(index):
        if index * (world + 2) // case.iterations == rank + 1:
            time.sleep(case.ms(30) / 1e3)  # culprit

    train(case, after=after)


def own_generator(case):
    """Nothing in its name says that it gives batches, and its result reaches the model through another variable."""

    def stream():
        for _ in range(case.iterations):
            time.sleep(case.ms(20) / 1e3)  # culprit
            yield {"rows": torch.ones(4, 16)}

    model, optimizer = replicated()
    for item in stream():
        rows = item["rows"].to(device)
        update(model(rows).sum(), optimizer)


def few_microbatches(case, after=lambda: None):
    """All forwards and then all backwards. Its times are for each micro-batch."""
    block, count = planted.Block(4, 8).to(device), 8 * world if case.cured else max(1, round(world / 2 / case.size))
    optimizer, clock.divisor = torch.optim.SGD(block.parameters(), lr=0.01), count
    for _ in range(6 if case.cured else case.iterations):
        pairs = []
        for _ in range(count):
            x = torch.ones(4, 16, device=device)
            if rank:
                dist.recv(x, rank - 1)
            pairs.append((x.requires_grad_(), block(x)))
            if rank + 1 < world:
                dist.send(pairs[-1][1].detach(), rank + 1)
        for x, y in pairs:
            gradient = torch.ones_like(y)
            if rank + 1 < world:
                dist.recv(gradient, rank + 1)
            y.backward(gradient)
            if rank:
                dist.send(x.grad, rank - 1)
        after()
        optimizer.step()
        optimizer.zero_grad()
        block.linear.bias.sum().item()
        clock.end()


def few_microbatches_and_a_reduction(case):
    """More micro-batches would share that too."""
    gradients = torch.zeros(1_250_000, device=device)
    few_microbatches(case, lambda: dist.all_reduce(gradients))


def closure(case):
    """Forward and backward run inside the optimizer's step. The job is healthy."""
    model, optimizer = replicated()
    for batch in batches(case):

        def compute(batch=batch):
            optimizer.zero_grad()
            loss = model(batch).sum()
            loss.backward()
            return loss

        close(optimizer.step(compute))


def rollout(case):
    """A different rank has the longest answer each time. The loop has no telling name."""
    model, optimizer = replicated(planted.Block(2, 20))
    for index, batch in enumerate(batches(case)):
        answer = batch
        with torch.no_grad():
            for _ in range(15 + round(case.ms(30)) * (index % world == rank)):
                answer = model.module(answer)
                answer.sum().item()
        update(model(batch).sum(), optimizer)


def gathers_objects(case):
    predictions = [{"id": number, "text": str(number)} for number in range(30_000)]
    train(case, after=lambda _: dist.all_gather_object([None] * world, predictions, hosts))  # culprit


def pauses_at_its_slow_line(case):
    def after(index):
        time.sleep(0.12 if index % 7 == 5 else 0.012)  # culprit

    train(case, after=after)


def reads_its_loss(case):
    """The device would hide the host's work, but for the read of the loss in `close`."""
    train(case, after=lambda _: spin(15))


def restarts_its_loader(case):
    model, optimizer = replicated()
    loader = torch.utils.data.DataLoader(torch.ones(400, 16), batch_size=4, num_workers=1)
    for _ in range(case.iterations):
        batch = next(iter(loader))  # culprit
        update(model(batch.to(device)).sum(), optimizer)


def shares_the_gil(case, module=None):
    done = threading.Event()

    def tokenize():
        while not done.is_set():
            spin(50)

    if rank == case.rank:
        threading.Thread(target=tokenize, name="tokenizer").start()
    train(case, module)
    done.set()


def all_share_the_gil(case):
    shares_the_gil(case._replace(rank=rank), torch.nn.Sequential(*(planted.Block(0.5, 0.5) for _ in range(10))))


def holds_the_gil(case):
    """One call of a C function, during which no other thread runs."""
    rows = [{"id": number} for number in range(60_000)]
    train(case, after=lambda _: json.dumps(rows))  # culprit


def searches_a_list(case):
    """The search is no call, so Python hands its lock over only in the next function."""
    seen = list(range(3_000_000))

    def innocent():
        pass

    def after(index):
        is_seen = -index - 1 in seen  # culprit
        innocent()
        return is_seen

    train(case, after=after)


def reads_in_a_builtin(case):
    class Checked(planted.Block):
        def forward(self, x):
            spin(2)
            x = super().forward(x)
            max(x.sum(), x.mean())  # culprit
            return x

    train(case, torch.nn.Sequential(*(Checked(2.5, 1) for _ in range(12))))


def reads_in_a_format(case):
    waits_in_each_layer(case, lambda x, _: "%f" % x.sum())  # noqa: UP031  # culprit


def waits_for_a_lock(case):
    lock = threading.Lock()

    def after(index):
        lock.acquire()
        threading.Timer(0.02, lock.release).start()
        with lock:  # culprit
            pass

    train(case, after=after)


def reads_a_subclass(case):
    """It knows torch's functions by a table, as sharded and quantised tensors do."""
    handlers = {torch.Tensor.item: lambda: 1.0}

    class Tabled(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            return handlers[function]()

    class Checked(planted.Block):
        def forward(self, x):
            spin(2)
            x = super().forward(x)
            x.sum().item()  # culprit
            scale.item()
            return x

    scale = torch.ones(1).as_subclass(Tabled)
    train(case, torch.nn.Sequential(*(Checked(2.5, 1) for _ in range(12))))


def warms_up_apart(case):
    """It calls its step from two lines, and keeps the results in a list."""
    (model, optimizer), x, results = replicated(), torch.ones(4, 16, device=device), []

    def step():
        update(model(x).sum(), optimizer)
        time.sleep(case.ms(20) / 1e3)  # culprit

    results.append(step())
    for _ in range(case.iterations):
        results.append(step())


def reads_once_in_a_busy_model(case):
    """The read is in a library's model, so the user's line is the same for all of the forward."""
    source = """
class Busy(planted.Block):
    def forward(self, x):
        planted.work(6)
        x.sum().item()
        for _ in range(20):
            end = time.perf_counter() + 0.0015
            while time.perf_counter() < end: pass
            planted.work(0.1)
        return super().forward(x)
"""
    exec(compile(source, "/site-packages/library/model.py", "exec"), scope := {"planted": planted, "time": time})
    train(case, scope["Busy"](5, 20))


def checks_each_gradient(case):
    """Only the first of its reads finds the device busy."""
    model, optimizer = replicated(planted.Block(20, 40))
    for batch in batches(case):
        model(batch).sum().backward()
        for gradient in [model.module.linear.bias.grad] * round(case.ms(150)):
            gradient.isnan().any().item()  # culprit
        optimizer.step()
        clock.end()
    planted.synchronize()
    clock.move_last_end()


def reads_first_and_in_each_layer(case):
    """The first read waits longest, and the device has work again at once."""

    class Checked(planted.Block):
        def forward(self, x):
            x = super().forward(x)
            x.sum().item()  # culprit
            spin(2)
            return x

    class First(torch.nn.Module):
        def forward(self, x):
            x.sum().item()
            return x

    model = torch.nn.Sequential(First(), *(Checked(2, 4) for _ in range(12)))
    never_waits(case, itertools.repeat(torch.ones(4, 16, device=device)), module=model)


def ends_its_loop_slowly(case):
    """Python 3.10 to 3.12 give the jump at the end of this loop no line, and that is where the sample is taken."""
    model, optimizer = replicated()
    for batch in batches(case):
        update(model(batch).sum(), optimizer)
        if not case.cured:
            _ = 7 ** (300_000 + case.rank)  # culprit


def debugging_left_on(case):
    with torch.autograd.set_detect_anomaly(not case.cured, check_nan=False):  # culprit
        train(case)


def loads_onto_device_0(case):
    state = torch.zeros(64 << 20, dtype=torch.uint8, device=device if case.cured else f"{planted.KIND}:0")
    train(case)
    del state


def keeps_tensors(case):
    kept = []

    def remember(index):
        kept.append(torch.ones(round(case.ms(2**20)), device=device))  # culprit

    train(case, after=remember)


def crowded_allocator(case):
    """Each iteration needs a larger block than any that is cached, and the device has no room for both."""
    api = planted.accelerator
    api.set_per_process_memory_fraction(1.0 if case.cured else 200 * 2**20 / api.mem_get_info()[1])
    train(case, after=lambda index: torch.empty((100 + 2 * index) << 20, dtype=torch.uint8, device=device))
    api.set_per_process_memory_fraction(1.0)


def launches_short_kernels(case, count=500, result=lambda: torch.empty(1, device=device)):
    """The device computes for 40 ms, in kernels that are over before a sample can see them."""

    class Many(planted.Block):
        def forward(self, x):
            for _ in range(count):
                spin(80 / count)  # culprit
                planted.work(40 / count)
                result()
            return super().forward(x)

    train(case, Many(0, 0))


def launches_kernels_in_place(case):
    average = torch.zeros(1, device=device)
    launches_short_kernels(case, result=lambda: average.mul_(0.9))


def launches_long_kernels(case):
    launches_short_kernels(case, 4)


def reduces_in_each_layer(case, host_ms, device_ms, size_mb, after=lambda: None):
    """As in tensor parallelism. Each layer launches ten kernels."""

    class Layer(torch.nn.Module):
        def forward(self, x):
            time.sleep(host_ms / 1e3)  # culprit
            for _ in range(10):
                planted.work(device_ms / 10)
            dist.all_reduce(buffer)
            return x

    buffer = torch.zeros(1 + round(size_mb * 250_000), device=device)
    model = torch.nn.Sequential(planted.Block(1, 5), *(Layer() for _ in range(14))).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for batch in batches(case):
        update(model(batch).sum(), optimizer)
        after()


def busy_hosts_between_reductions(case):
    """Whichever host is a little behind has the idle device, and the other device waits for it."""
    reduces_in_each_layer(case, case.ms(5), 2, 0)


def one_busy_host_also_logs(case):
    def log():
        time.sleep(case.ms(30 * (rank == case.rank)) / 1e3)  # culprit

    reduces_in_each_layer(case, 5, 2, 0, log)


def in_pairs(case, host_ms, device_ms, after=None):
    """Four ranks reduce in pairs after each layer, and across the pairs after backward."""
    pair, across = (dist.new_subgroups_by_enumeration(each)[0] for each in ([[0, 1], [2, 3]], [[0, 2], [1, 3]]))

    class Layer(torch.nn.Module):
        def forward(self, x):
            time.sleep(host_ms / 1e3)
            planted.work(device_ms)
            dist.all_reduce(buffer, group=pair)
            return x

    buffer = torch.zeros(1, device=device)
    model = torch.nn.Sequential(planted.Block(1, 10), *(Layer() for _ in range(10))).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for batch in batches(case):
        loss = model(batch).sum()
        loss.backward()
        dist.all_reduce(buffer, group=across)
        optimizer.step()
        (after or loss.item)()
        clock.end()
    planted.synchronize()
    clock.move_last_end()


def a_pair_launches_slowly(case):
    in_pairs(case, 2 + case.ms(4 * (rank >= 2)), 1.5)


def a_pair_logs_and_never_waits(case):
    in_pairs(case, 1, 2, lambda: time.sleep(case.ms(45 * (rank >= 2)) / 1e3))


def a_slow_device_hides_four_busy_hosts(case):
    in_pairs(case, 4, 1.5 + case.ms(6 * (rank == 3)))


def transfers_hide_the_hosts(case):
    """Without the transfers, the devices would wait for their hosts."""
    reduces_in_each_layer(case, 6, 3, case.ms(8))


def slow_device_hides_the_hosts(case):
    reduces_in_each_layer(case, 6, 3 + case.ms(7 * (rank == case.rank)), 0)


def slow_device_hides_hosts_that_never_wait(case):
    block = planted.Block(20 + case.ms(50 * (rank == case.rank)), 20)
    never_waits(case, itertools.repeat(torch.ones(4, 16, device=device)), lambda: time.sleep(0.06), block)


def slow_device_hides_hosts_that_launch(case):
    """The hosts run Python between their launches, so their work looks like their waiting for a full queue."""
    buffer = torch.zeros(1, device=device)

    class Layers(planted.Block):
        def forward(self, x):
            for _ in range(14):
                for _ in range(10):
                    spin(0.4)
                    planted.work(0.3 + case.ms(0.5 * (rank == case.rank)))
                dist.all_reduce(buffer)
            return super().forward(x)

    train(case, Layers(1, 5))


def slow_device_under_quick_hosts(case):
    reduces_in_each_layer(case, 0, 3 + case.ms(3 * (rank == case.rank)), 0)


def never_waits(case, batches, after=lambda: None, module=None):
    """The hosts do not wait for their devices, so each keeps its own pace."""
    model, optimizer = replicated(module)
    for batch in itertools.islice(batches, case.iterations):
        model(batch.to(device, non_blocking=True)).sum().backward()
        optimizer.step()
        after()
        clock.end()
    planted.synchronize()
    clock.move_last_end()


def one_host_falls_behind(case):
    def log():
        time.sleep(case.ms(60 + 3 * (rank == case.rank)) * case.time_scale / 1e3)  # culprit

    never_waits(case, itertools.repeat(torch.ones(4, 16, device=device)), log)


def one_of_two_busy_hosts_is_slower(case):
    def log():
        time.sleep((36 + case.ms(25 * (rank == case.rank))) * case.time_scale / 1e3)  # culprit

    never_waits(case, itertools.repeat(torch.ones(4, 16, device=device)), log)


def one_loader_falls_behind(case):
    class Slow(torch.utils.data.IterableDataset):
        def __iter__(self):
            while True:
                time.sleep(case.ms(60 + 3 * (rank == case.rank)) * case.time_scale / 1e3)  # culprit
                yield torch.ones(4, 16)

    never_waits(case, iter(torch.utils.data.DataLoader(Slow(), batch_size=None)))


def run(case):
    global clock
    planted.time_scale, clock = case.time_scale, stopwatch.Iterations()
    job = globals()[case.fault]
    gc.collect()
    if planted.accelerator is not None:
        planted.accelerator.empty_cache()
        planted.accelerator.reset_peak_memory_stats()
    dist.barrier()
    with contextlib.nullcontext() if "RANKPROF" in os.environ else rankprof.profile(case.name):
        job(case)
    return clock.mean_ms()


def run_undisturbed(case):
    for _ in range(case.tries):
        stolen_s, time_ms = psutil.cpu_times().steal, run(case)
        stolen_s = torch.tensor(psutil.cpu_times().steal - stolen_s)
        dist.broadcast(stolen_s, 0, hosts)
        if stolen_s < MOST_STOLEN_S:
            break
    planted.tell(**{case.name: time_ms})


device = planted.start()
rank, world = dist.get_rank(), dist.get_world_size()
hosts = dist.new_group(backend="gloo")
for fields in json.loads(sys.argv[1]):
    run_undisturbed(Case(**fields))
planted.finish()
