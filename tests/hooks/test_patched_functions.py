"""A job may do with a function that rankprof wraps whatever it could do with the original."""

import collections.abc
import concurrent.futures
import inspect
import pickle
import sys
import types
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint
from cpu_loops import Sleepy, X, counts, sgd
from torch._subclasses import FakeTensorMode

import rankprof


def train(model, optimizer, batch=X, iterations=4):
    for _ in range(iterations):
        model(batch).sum().backward()
        optimizer.step()


@pytest.fixture
def run():
    with rankprof.profile("runs") as run:
        model = Sleepy()
        train(model, sgd(model))
        yield run


def test_every_wrapped_function_of_a_module_can_be_pickled(run):
    public = [each for name, each in list(sys.modules.items()) if "._" not in name]
    modules = [each for each in public if type(each) is types.ModuleType]
    functions = (each for module in modules for each in list(vars(module).values()) if type(each) is types.FunctionType)
    wrapped = {each for each in functions if each.__globals__["__name__"].startswith("rankprof.hooks")}
    wrapped = {each for each in wrapped if not each.__module__.startswith("rankprof")}
    assert {torch.save, torch.load, torch.distributed.checkpoint.save_state_dict} <= wrapped
    for each in (*wrapped, sys.exit, sys.getswitchinterval):
        assert pickle.loads(pickle.dumps(each)) is each


def test_a_job_may_save_in_a_pool_of_processes(run):
    with concurrent.futures.ProcessPoolExecutor(1) as pool:
        pool.submit(torch.save, [7], "state.pt").result(60)
        assert pool.submit(torch.load, "state.pt").result(60) == [7]


def test_an_inherited_static_method_gets_no_self(run):
    Path("bytes").write_bytes(b"ab")
    assert torch.UntypedStorage().from_file("bytes", False, 2).tolist() == list(b"ab")


def test_a_class_may_keep_a_builtin(run):
    class Runner:
        exit, interval = sys.exit, sys.getswitchinterval

    assert Runner().interval() == pytest.approx(0.005)
    with pytest.raises(SystemExit, match="0"):
        Runner().exit(0)


@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_torchscript_may_save(run):
    def save(x):
        torch.save(x, "scripted.pt")
        return x

    assert "aten::save" in str(torch.jit.script(save).graph)


@pytest.mark.skipif(torch.__version__ < "2.6", reason="its groups take backends in another way")
def test_a_process_group_may_be_written_in_python(run):
    class Counting(dist.ProcessGroup):
        calls = 0

        def allreduce(self, *args):
            self.calls += 1
            return super().allreduce(*args)

    group, gloo = Counting(0, 1), dist.ProcessGroup.BackendType.GLOO
    group._register_backend(torch.device("cpu"), gloo, dist.ProcessGroupGloo(dist.HashStore(), 0, 1))
    # Such a group calls gloo with the GIL held. If gloo's thread were freeing an earlier Work just then, PyTorch would
    # deadlock, with rankprof or without. So both are kept.
    works = group.allreduce([X.clone()], dist.AllreduceOptions()), group.broadcast([X.clone()], dist.BroadcastOptions())
    assert [work.wait() for work in works] == [True, True]
    assert group.calls == 1


def test_a_lazy_batch_is_read_only_by_the_job():
    reads = []

    class Batch(collections.abc.Mapping):
        def __getitem__(self, name):
            reads.append(name)
            return X

        def __iter__(self):
            return iter(["x", "input_ids"])

        def __len__(self):
            return 2

    class Model(Sleepy):
        def forward(self, batch):
            return super().forward(batch["x"])

    with rankprof.profile("runs") as run:
        model = Model()
        optimizer = sgd(model)
        for batch in torch.utils.data.DataLoader([0] * 4, batch_size=None, collate_fn=lambda _: Batch()):
            train(model, optimizer, batch, iterations=1)
    assert (reads, counts(run)) == (["x"] * 4, {"train": 4})


def test_a_model_that_calls_itself_can_recurse_as_deep_as_without_rankprof():
    class Tree(Sleepy):
        def forward(self, depth):
            return self(depth - 1) if depth else len(inspect.stack(0))

    def frames_per_level(model):
        return (model(20) - model(10)) / 10

    bare = frames_per_level(Tree())
    with rankprof.profile("runs"):
        assert frames_per_level(Tree()) == bare


@pytest.mark.skipif(torch.__version__ < "2.3", reason="its optimizers do not take fake tensors")
def test_an_estimate_with_fake_tensors_is_no_new_run_and_gets_no_warning():
    with rankprof.profile("runs") as run, warnings.catch_warnings():
        warnings.filterwarnings("error", ".*FakeTensor")
        model = Sleepy()
        optimizer = sgd(model)
        train(model, optimizer)
        with FakeTensorMode():
            fake = Sleepy()
            train(fake, sgd(fake), torch.ones(4, 2), iterations=1)
        train(model, optimizer)
    assert (len(run.runs), counts(run)["train"] in (8, 9)) == (1, True)
