"""torchtitan's own training program on its Llama 3 debug model: eight updates of 256 tokens on each replica.

Its one argument is the degree of tensor parallelism. FSDP2 takes the other ranks. Each version is set up differently.
"""

import importlib
import json
import os
import runpy
import sys
from importlib.metadata import version
from pathlib import Path

from tokenizers import Tokenizer, models, pre_tokenizers

TP = int(sys.argv[1])
# A folder for each rank, since there is no process group yet with which to wait for a single writer.
FOLDER = Path(f"assets-{os.environ['RANK']}").resolve()
SHARED = f"""
    --training.steps 8 --training.local_batch_size 2 --training.seq_len 128 --parallelism.tensor_parallel_degree {TP}
"""
ARGUMENTS = {
    "0.2.2": f"""
        --model.name llama3 --model.flavor debugmodel --model.hf_assets_path {FOLDER}/tokenizer {SHARED}
        --training.dataset c4_test --training.dataset_path {FOLDER}/text --activation_checkpoint.mode full
        --metrics.log_freq 1
    """,
    "0.3.0": f"""
        --module llama3 --config llama3_debugmodel {SHARED}
        --hf_assets_path {FOLDER}/tokenizer --dataloader.dataset_path {FOLDER}/text
    """,
    "0.4.0": "--module recipe --config recipe",
}


def write_assets():
    """The wheel leaves out the tokenizer and the text that the debug model trains on."""
    words = [f"w{index}" for index in range(61)]
    special = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    vocabulary = {word: index for index, word in enumerate([*special.values(), *words])}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token=special["unk_token"]))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    for name in ("tokenizer", "text"):
        (FOLDER / name).mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(FOLDER / "tokenizer/tokenizer.json"))
    (FOLDER / "tokenizer/tokenizer_config.json").write_text(json.dumps(special))
    documents = [json.dumps({"text": " ".join(words[row % 30 :])}) for row in range(256)]
    (FOLDER / "text/train.jsonl").write_text("\n".join(documents))


def recipe():
    """From 0.4 on, a job is set up in Python."""
    from torchtitan.config.parallelism import ParallelismConfig
    from torchtitan_recipes.tests.models.llama3 import DATASETS, llama3_debugmodel

    DATASETS["c4_test"].source.load_dataset_kwargs["data_files"] = str(FOLDER / "text/train.jsonl")
    config = llama3_debugmodel(32, parallelism=ParallelismConfig(tensor_parallel_degree=TP))
    config.hf_assets_path, config.training.steps = str(FOLDER / "tokenizer"), 8
    return config


def stand_in_for_nightly():
    """0.4.0 names things that only a nightly PyTorch has, and that this model does not need."""
    from torch.distributed import fsdp, pipelining

    pipelining.analyze_pipeline_activation_liveness = pipelining.PipelineStageInfo = None
    policy = fsdp.MixedPrecisionPolicy
    fsdp.MixedPrecisionPolicy = lambda param_dtype_override_fn=None, **options: policy(**options)


def main():
    write_assets()
    os.environ.update(HF_HUB_OFFLINE="1", HF_HOME=str(FOLDER / "cache"))
    sys.argv[1:] = ARGUMENTS[version("torchtitan")].split()
    if version("torchtitan") == "0.2.2":  # the simulator has no cuDNN
        attention = importlib.import_module("torchtitan.models.attention")
        attention.ScaledDotProductAttentionWrapper.sdpa_backends = [attention.SDPBackend.FLASH_ATTENTION]
    if version("torchtitan") == "0.4.0":
        sys.modules["recipe"] = sys.modules[__name__]
        stand_in_for_nightly()
    runpy.run_module("torchtitan.train", run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    main()
