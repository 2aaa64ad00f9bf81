"""Hugging Face's Trainer on two CPU ranks, with accumulation, recomputation, evaluation and checkpoints."""

import planted
import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

RANKS, BATCH, LENGTH, VOCABULARY = 2, 2, 16, 64


def dataset(batches_per_rank):
    text = torch.randint(VOCABULARY, (batches_per_rank * RANKS * BATCH, LENGTH))
    return [{"input_ids": row, "labels": row} for row in text]


def main():
    torch.manual_seed(0)
    config = GPT2Config(
        vocab_size=VOCABULARY, n_positions=LENGTH, n_embd=32, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0
    )
    arguments = TrainingArguments(
        output_dir="checkpoints",
        use_cpu=True,
        ddp_backend="gloo",
        max_steps=8,
        learning_rate=1e-3,
        per_device_train_batch_size=BATCH,
        per_device_eval_batch_size=BATCH,
        gradient_accumulation_steps=2,
        gradient_checkpointing=True,
        eval_strategy="steps",
        eval_steps=4,
        save_steps=4,
        logging_steps=1,
        report_to="none",
        disable_tqdm=True,
    )
    trainer = Trainer(GPT2LMHeadModel(config), arguments, train_dataset=dataset(16), eval_dataset=dataset(3))
    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    planted.tell(updates=trainer.state.global_step, losses=losses)
    planted.finish()


if __name__ == "__main__":
    main()
