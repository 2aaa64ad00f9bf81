"""PyTorch's own kinds of parallelism, on four gloo ranks, each with and without a profile."""

import pytest
import torch
from harness import ON_CPU, median, rows, slow, torchrun

import rankprof

pytestmark = pytest.mark.skipif(torch.__version__ < "2.6", reason="needs FSDP2 and tensor parallelism on the CPU")


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    source = """
        import contextlib, planted, torch, rankprof
        from torch import nn
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
        from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

        class Model(nn.Sequential):
            def forward(self, input_ids):
                return super().forward(input_ids)

        def split(model, mesh):
            return parallelize_module(model, mesh, {"1": ColwiseParallel(), "3": RowwiseParallel()})

        def both(model):
            mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp_shard", "tp"))
            return fully_shard(split(model, mesh["tp"]), mesh=mesh["dp_shard"])

        planted.start()
        line, bf16 = init_device_mesh("cpu", (4,)), MixedPrecisionPolicy(torch.bfloat16)
        cases = {
            "fsdp": lambda model: FullyShardedDataParallel(model, device_id=torch.device("cpu")),
            "fsdp2": lambda model: fully_shard(model, mesh=line, mp_policy=bf16),
            "tp": lambda model: split(model, line),
            "both": both,
        }
        for name, parallelize in cases.items():
            results = []
            for profile in (contextlib.nullcontext(), rankprof.profile(name)):
                torch.manual_seed(0)
                model = parallelize(Model(nn.Embedding(8, 8), nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8)))
                optimizer, losses = torch.optim.Adam(model.parameters(), foreach=False), []
                with profile:
                    for _ in range(4):
                        loss = model(torch.arange(8).view(2, 4)).square().mean()
                        loss.backward()
                        optimizer.step()
                        optimizer.zero_grad()
                        losses.append(loss.item())
                results.append(losses)
            planted.tell(**{name: results})
        planted.finish()
    """
    return torchrun(4, source, folder=tmp_path_factory.mktemp("layouts"), env=ON_CPU)


@pytest.mark.parametrize(
    ("name", "config", "dtype", "places"),
    [
        ("fsdp", "dp4-tp1-pp1-cp1-noRC", "fp32", [(rank, None) for rank in range(4)]),
        ("fsdp2", "dp4-tp1-pp1-cp1-noRC", "bf16", [(rank, None) for rank in range(4)]),
        ("tp", "dp1-tp4-pp1-cp1-noRC", "fp32", [(None, rank) for rank in range(4)]),
        ("both", "dp2-tp2-pp1-cp1-noRC", "fp32", [(0, 0), (0, 1), (1, 0), (1, 1)]),
    ],
)
def test_the_layout_is_detected_and_losses_are_bit_identical(job, name, config, dtype, places):
    run = rankprof.load(job.folder / name)
    assert (run.config, run.meta["dtype"], len(rows(run, "iterations", finished=True))) == (config, dtype, 4 * 4)
    assert [(row["dp"], row["tp"]) for row in rows(run, "ranks")] == places
    assert all(bare == profiled for bare, profiled in (facts[name] for facts in job.facts.values()))
    seconds = max(sum(row["time_ms"] for row in rows(run, "iterations", rank=r, warmup=False)) for r in range(4)) / 1e3
    assert median(run, "iterations", "tokens") == 8
    assert run.throughput["train"]["tokens_per_s"] == pytest.approx(2 * 8 * int(config[2]) / seconds)


@slow
def test_collectives_still_compile_into_one_graph_under_ddp():
    job = torchrun(
        2,
        """
        import planted, torch, torch.distributed as dist, rankprof
        from torch.distributed import _functional_collectives as collectives

        class Model(torch.nn.Linear):
            def forward(self, x):
                return super().forward(collectives.all_reduce(x, "sum", dist.group.WORLD))

        planted.start()
        operator = torch.ops._c10d_functional.all_reduce
        table, graphs = {operator: "packet", operator.default: "overload"}, []
        backend = lambda graph, inputs: graphs.append(graph) or graph
        model = torch.nn.parallel.DistributedDataParallel(torch.compile(Model(2, 2), fullgraph=True, backend=backend))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        with rankprof.profile("runs"):
            for _ in range(40):
                model(torch.ones(2)).sum().backward()
                optimizer.step()
            planted.tell(graphs=len(graphs), found=[table.get(operator), table.get(operator.default)])
        planted.finish()
        """,
        env=ON_CPU,
    )
    assert list(job.facts.values()) == [{"graphs": 1, "found": ["packet", "overload"]}] * 2
    assert len(rows(rankprof.load("runs"), "transfers", rank=0, iteration=5, kind="all_reduce")) == 2
