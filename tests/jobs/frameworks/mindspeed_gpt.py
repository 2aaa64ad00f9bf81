"""Megatron-LM's own pretrain_gpt.py under MindSpeed, with a tiny GPT and mock data.

MINDSPEED_DIR and MEGATRON_LM_DIR name the two checkouts. Arguments are added to the defaults, and override them.
"""

import os
import runpy
import sys

DEFAULTS = """
    --num-layers 2 --hidden-size 64 --num-attention-heads 4 --seq-length 64 --max-position-embeddings 64
    --micro-batch-size 2 --global-batch-size 8 --train-iters 8 --lr 1e-4 --bf16
    --attention-dropout 0 --hidden-dropout 0 --transformer-impl local --use-flash-attn
    --mock-data --tokenizer-type NullTokenizer --vocab-size 127 --num-workers 0
    --log-interval 1 --eval-interval 8 --eval-iters 0 --no-one-logger
"""
# The simulator does no arithmetic, so this check would read stale memory.
DEFAULTS += " --no-check-for-nan-in-loss-and-grad"
# Fused kernels may need CANN's toolkit to build, and the simulator has none.
DEFAULTS += " --no-gradient-accumulation-fusion --no-masked-softmax-fusion"


def main():
    megatron = os.environ["MEGATRON_LM_DIR"]
    script = os.path.join(megatron, "pretrain_gpt.py")
    sys.path[:0] = [megatron, os.environ["MINDSPEED_DIR"]]
    # The adaptor chooses its patches from the command line as it is imported.
    sys.argv = [script, *DEFAULTS.split(), *sys.argv[1:]]
    import mindspeed.megatron_adaptor  # noqa: F401

    runpy.run_path(script, run_name="__main__")


if __name__ == "__main__":
    main()
