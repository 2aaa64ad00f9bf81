"""Hugging Face's Trainer on an accelerator, with each of some planted slowdowns in turn: hf_slowdowns.py FAULT..."""

import sys
import time

import planted
import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments, default_data_collator

import rankprof

STEPS, LENGTH, VOCABULARY = 24, 16, 64


def spin(ms):
    end = time.perf_counter() + ms / 1e3
    while time.perf_counter() < end:
        pass


def train(fault):
    ends = []

    class Tracker(TrainerCallback):
        def on_log(self, *args, **kwargs):
            time.sleep(0.08 * (fault == "slow_callback"))
            ends.append(time.perf_counter())

    def collate(rows):
        time.sleep(0.08 * (fault == "slow_collator"))
        return default_data_collator(rows)

    def check(module, inputs, output):
        planted.work(15)
        if fault == "reads_back":
            inputs[0].sum().item()
        spin(10)

    config = GPT2Config(
        vocab_size=VOCABULARY, n_positions=LENGTH, n_embd=32, n_layer=4, n_head=2, bos_token_id=0, eos_token_id=0
    )
    model = GPT2LMHeadModel(config)
    for block in model.transformer.h:
        block.register_forward_hook(check)
    model.lm_head.register_forward_hook(lambda *_: planted.work(40))
    arguments = TrainingArguments(
        output_dir="checkpoints",
        max_steps=STEPS,
        per_device_train_batch_size=2,
        save_strategy="no",
        logging_steps=1,
        logging_nan_inf_filter=False,  # a simulator's losses mean nothing
        report_to="none",
        disable_tqdm=True,
    )
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(VOCABULARY, (8 * STEPS, LENGTH))]
    trainer = Trainer(model, arguments, train_dataset=rows, data_collator=collate, callbacks=[Tracker()])
    with rankprof.profile(fault):
        trainer.train()
    planted.tell(**{fault: (ends[STEPS - 1] - ends[1]) / (STEPS - 2) * 1e3})


if __name__ == "__main__":
    for each in sys.argv[1:]:
        train(each)
    planted.finish()
