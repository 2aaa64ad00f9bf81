"""torchtitan's own training program on its Llama 3 debug model, with FSDP2 over all ranks.

Arguments are added to the defaults, and override them. `--training.disable_cuda_graphs` turns graph replay off.
"""

import json
import os
import runpy
import sys
from pathlib import Path

from tokenizers import Tokenizer, models, pre_tokenizers

DEFAULTS = """
    --module llama3 --config llama3_debugmodel
    --training.steps 8 --training.local_batch_size 2 --training.seq_len 128
"""


def write_assets(folder):
    """The wheel leaves out the tokenizer and the text that the debug model trains on."""
    words = [f"w{index}" for index in range(61)]
    special = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    vocabulary = {word: index for index, word in enumerate([*special.values(), *words])}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token=special["unk_token"]))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    for name in ("tokenizer", "text"):
        (folder / name).mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer/tokenizer.json"))
    (folder / "tokenizer/tokenizer_config.json").write_text(json.dumps(special))
    documents = [json.dumps({"text": " ".join(words[row % 30 :])}) for row in range(256)]
    (folder / "text/train.jsonl").write_text("\n".join(documents))


def main():
    # A folder for each rank, since there is no process group yet with which to wait for a single writer.
    folder = Path(f"assets-{os.environ['RANK']}").resolve()
    write_assets(folder)
    os.environ.update(HF_HUB_OFFLINE="1", HF_HOME=str(folder / "cache"))
    paths = ["--hf_assets_path", str(folder / "tokenizer"), "--dataloader.dataset_path", str(folder / "text")]
    sys.argv[1:1] = [*DEFAULTS.split(), *paths]
    runpy.run_module("torchtitan.train", run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    main()
