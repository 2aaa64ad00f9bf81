"""Two workers under Ray Train. Rank 1 raises in the first attempt, and the second resumes from a checkpoint."""

import os
import tempfile
from pathlib import Path

import ray
import ray.train.torch
import torch
from ray import train
from tiny_gpt import Gpt


def fit():
    model = train.torch.prepare_model(Gpt(prompt_ms=20))
    optimizer, first = torch.optim.AdamW(model.parameters()), 0
    if checkpoint := train.get_checkpoint():
        with checkpoint.as_directory() as folder:
            saved = torch.load(Path(folder, "state.pt"))
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        first = saved["step"]
    tokens = torch.ones(2, 4, dtype=torch.long)
    for step in range(first, 80):
        if step == 70 and not first and train.get_context().get_world_rank() == 1:
            raise ValueError("a bad batch")
        model(tokens, tokens).backward()
        optimizer.step()
        if step == 19:
            with tempfile.TemporaryDirectory() as folder:
                saved = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step + 1}
                torch.save(saved, Path(folder, "state.pt"))
                train.report({}, checkpoint=train.Checkpoint.from_directory(folder))


ray.init(include_dashboard=False, _node_ip_address="127.0.0.1", object_store_memory=100 << 20, num_cpus=4)
train.torch.TorchTrainer(
    fit,
    scaling_config=train.ScalingConfig(num_workers=2),
    run_config=train.RunConfig(storage_path=os.getcwd(), failure_config=train.FailureConfig(max_failures=1)),
).fit()
ray.shutdown()
