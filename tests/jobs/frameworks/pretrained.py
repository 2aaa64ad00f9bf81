"""Pretrained models, trained as a new user would. The argument picks the job, which tells what a stopwatch saw."""

import copy
import sys
import time

import planted
import torch
import transformers


def timed(function, *args, **kwargs):
    began = time.perf_counter()
    function(*args, **kwargs)
    return (time.perf_counter() - began) * 1e3


def train(model, batch, after_step=lambda number: None):
    optimizer = torch.optim.SGD([each for each in model.parameters() if each.requires_grad], lr=1e-5)

    def step():
        model(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    times_ms = []
    for number in range(5):
        model.train()
        times_ms.append(timed(step))
        after_step(number)
    planted.tell(train_ms=times_ms, parameters=sum(each.numel() for each in model.parameters()))


def seq2seq():
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained("google-t5/t5-small")
    model.generation_config.update(max_length=9, min_length=9)
    row = {"input_ids": [5] * 12 + [0] * 4, "attention_mask": [1] * 12 + [0] * 4, "labels": [7] * 40 + [-100] * 8}
    arguments = transformers.Seq2SeqTrainingArguments(
        "checkpoints",
        use_cpu=True,
        max_steps=4,
        per_device_train_batch_size=2,
        per_device_eval_batch_size=2,
        predict_with_generate=True,
        generation_max_length=9,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    trainer = transformers.Seq2SeqTrainer(
        model, arguments, train_dataset=[row] * 8, eval_dataset=[row] * 12, compute_metrics=lambda predictions: {}
    )
    trainer.train()
    planted.tell(eval_ms=timed(trainer.evaluate))


def lora():
    import peft

    base = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    model = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True))
    tokens, times_ms = torch.randint(1000, (2, 32)), []
    options = {"input_ids": tokens, "max_new_tokens": 8, "min_new_tokens": 8, "pad_token_id": 0}
    train(
        model,
        {"input_ids": tokens, "labels": tokens},
        lambda _: times_ms.append(timed(model.eval().generate, **options)),
    )
    planted.tell(eval_ms=times_ms)


def whisper():
    model = transformers.WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny")
    train(model, {"input_features": torch.randn(1, 80, 3000), "labels": torch.randint(1000, (1, 24))})


def resnet():
    model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    average = copy.deepcopy(model)

    @torch.no_grad()
    def update_average(number):
        for kept, new in zip(average.parameters(), model.parameters()):
            kept.lerp_(new, 0.01)

    train(model, {"pixel_values": torch.randn(4, 3, 160, 160), "labels": torch.arange(4)}, update_average)


globals()[sys.argv[1]]()
