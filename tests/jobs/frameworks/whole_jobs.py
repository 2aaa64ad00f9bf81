"""Inference and post-training as their libraries show them. Each tells a digest of its results, and its times."""

import hashlib
import sys
import time

import planted
import torch
import torch.distributed as dist

NAME = "distilbert/distilgpt2"
SMALL_CACHE = {"num_blocks": 16, "block_size": 32, "max_batch_tokens": 64}
TEXTS = [f"The number after {each} is{' not' * (each % 3)} {each + 1}." for each in range(32)]


def digest(tensors):
    return hashlib.sha256(b"".join(each.detach().numpy().tobytes() for each in tensors)).hexdigest()


def timed(function, count, **facts):
    results, times_ms = [], []
    for _ in range(count):
        began = time.perf_counter()
        results.append(function())
        times_ms.append((time.perf_counter() - began) * 1e3)
    planted.tell(results=digest(results), times_ms=times_ms, **facts)


def generate():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model, prompt = (
        AutoModelForCausalLM.from_pretrained(NAME),
        AutoTokenizer.from_pretrained(NAME)(["Once upon a time"] * 2, return_tensors="pt"),
    )
    timed(lambda: model.generate(**prompt, max_new_tokens=12, min_new_tokens=12, num_beams=2, pad_token_id=0), 6)


def with_first_token(model, generate):
    """Times each call, and how long it takes until the main model's scores for its first token are there."""
    forwards, scored, first_ms = [], [], []

    def note(tokens, scores):
        scored.append(time.perf_counter())
        return scores

    def call():
        scored.clear()
        began, result = time.perf_counter(), generate(logits_processor=[note])
        first_ms.append((min(at for at in scored if at > forwards[0]) - began) * 1e3)
        forwards.clear()
        return result

    model.register_forward_hook(lambda *_: forwards.append(time.perf_counter()))
    timed(call, 6, first_ms=first_ms)


def transcribe():
    from transformers import WhisperForConditionalGeneration

    model, sound = WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny"), torch.randn(1, 80, 3000)
    with_first_token(model, lambda **more: model.generate(sound, max_new_tokens=8, min_new_tokens=8, **more))


def assisted():
    from transformers import AutoModelForCausalLM

    model, assistant = (AutoModelForCausalLM.from_pretrained(each) for each in ("openai-community/gpt2", NAME))
    options = {"assistant_model": assistant, "max_new_tokens": 12, "min_new_tokens": 12, "pad_token_id": 0}
    with_first_token(model, lambda **more: model.generate(torch.tensor([[464, 3797, 3332]]), **options, **more))


def guided_in_chunks():
    from transformers import AutoModelForCausalLM

    model, prompt = AutoModelForCausalLM.from_pretrained(NAME), torch.arange(7)[None]
    options = {"guidance_scale": 1.5, "prefill_chunk_size": 3, "max_new_tokens": 5, "min_new_tokens": 5}
    with_first_token(model, lambda **more: model.generate(prompt, pad_token_id=0, **options, **more))


def small_llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4}
    return LlamaForCausalLM(LlamaConfig(**sizes, vocab_size=50257)).eval()


def continuous_batching():
    from transformers import ContinuousBatchingConfig, GenerationConfig

    def call():
        answers = model.generate_batch([[5, 6, 7], [3, 4, 5, 6, 7, 8]], config, ContinuousBatchingConfig(**SMALL_CACHE))
        return torch.tensor([each.generated_tokens for each in answers.values()])

    model, config = small_llama(), GenerationConfig(max_new_tokens=7, eos_token_id=-1)
    timed(call, 6)


def autoencoder():
    from diffusers import AutoencoderKL

    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
    return AutoencoderKL(block_out_channels=(32, 32), **blocks).eval()


def decode():
    model, latents = autoencoder(), torch.randn(2, 4, 24, 24)
    with torch.no_grad():
        timed(lambda: model.decode(latents).sample, 6)


def stable_diffusion():
    from diffusers import DDIMScheduler, StableDiffusionPipeline, UNet2DConditionModel

    denoiser = UNet2DConditionModel(
        16,
        block_out_channels=(32, 32),
        layers_per_block=1,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        cross_attention_dim=32,
    )
    scheduler = DDIMScheduler(steps_offset=1, clip_sample=False)
    pipe = StableDiffusionPipeline(
        autoencoder(), None, None, denoiser, scheduler, None, None, requires_safety_checker=False
    )
    pipe.set_progress_bar_config(disable=True)
    prompts = {"prompt_embeds": torch.randn(1, 8, 32), "negative_prompt_embeds": torch.zeros(1, 8, 32)}
    return pipe, lambda: pipe(**prompts, num_inference_steps=4, output_type="pt").images


def pipeline():
    timed(stable_diffusion()[1], 6)


def diffusion_training():
    """As in diffusers' own scripts, the denoiser stays in train mode for the samples after each epoch."""
    pipe, sample = stable_diffusion()
    optimizer, text = torch.optim.SGD(pipe.unet.parameters(), lr=0.01), torch.randn(2, 8, 32)
    pipe.vae.requires_grad_(False)
    sums = []
    for _ in range(2):
        for images in torch.utils.data.DataLoader(torch.randn(8, 3, 32, 32), batch_size=2):
            latents = pipe.vae.encode(images).latent_dist.mean
            pipe.unet(latents, 1, text).sample.square().mean().backward()
            optimizer.step()
        sums += [sample().sum().item() for _ in range(3)]
    planted.tell(results=sums)


def arguments(kind, **more):
    return kind(
        "out", max_steps=6, use_cpu=True, bf16=False, report_to="none", disable_tqdm=True, save_strategy="no", **more
    )


def sft():
    from datasets import Dataset
    from peft import LoraConfig
    from trl import SFTConfig, SFTTrainer

    config, data = arguments(SFTConfig, per_device_train_batch_size=4), Dataset.from_dict({"text": TEXTS})
    trainer = SFTTrainer(NAME, config, train_dataset=data, peft_config=LoraConfig(task_type="CAUSAL_LM"))
    trainer.train()
    began = time.perf_counter()
    trainer.save_model("out")
    planted.tell(save_ms=(time.perf_counter() - began) * 1e3, tokens=trainer.state.log_history[-1].get("num_tokens"))
    planted.tell(results=digest(trainer.model.parameters()))


def grpo(name=NAME, method="generate", **options):
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    class Steps(TrainerCallback):
        def on_optimizer_step(self, *args, **kwargs):
            ends.append(time.perf_counter())

    def reward(completions, **kwargs):
        return [float(len(each)) for each in completions]

    def stopwatch(*args, **kwargs):
        began = time.perf_counter()
        result = original(*args, **kwargs)
        generating.append(time.perf_counter() - began)
        return result

    config = arguments(
        GRPOConfig, per_device_train_batch_size=4, num_generations=4, max_completion_length=16, beta=0.04, **options
    )
    ends, generating = [], []
    trainer = GRPOTrainer(name, reward, config, Dataset.from_dict({"prompt": TEXTS}), callbacks=[Steps()])
    original = getattr(trainer.model, method)
    setattr(trainer.model, method, stopwatch)
    trainer.train()
    planted.tell(
        results=digest(trainer.model.parameters()), generation_share=sum(generating[2:]) / (ends[-1] - ends[1])
    )


def grpo_with_continuous_batching():
    from transformers import AutoTokenizer

    small_llama().save_pretrained("llama")
    AutoTokenizer.from_pretrained(NAME).save_pretrained("llama")
    options = {"use_transformers_continuous_batching": True, "transformers_continuous_batching_config": SMALL_CACHE}
    grpo("llama", "generate_batch", **options)


def nanogpt():
    from tiny_gpt import VOCABULARY, Gpt

    model, text = torch.compile(Gpt()), torch.randint(VOCABULARY, (5000,))
    optimizer = torch.optim.AdamW(model.parameters())

    def get_batch():
        starts = torch.randint(len(text) - 33, (4,))
        return (torch.stack([text[at + shift : at + shift + 32] for at in starts]) for shift in (0, 1))

    for iteration in range(8):
        if iteration % 4 == 0:
            with torch.no_grad():
                for _ in range(3):
                    model.eval()(*get_batch())
        for _ in range(3):
            model.train()(*get_batch()).backward()
        optimizer.step()
        optimizer.zero_grad()
    planted.tell(results=digest(model.parameters()))


def roles():
    import ray
    from tiny_gpt import Gpt

    @ray.remote(num_cpus=0)
    class Rollout:
        def __init__(self):
            torch.manual_seed(0)
            self.model = Gpt(prompt_ms=50, token_ms=50)

        def sample(self):
            return self.model.generate(torch.ones(2, 4, dtype=torch.long), 6).expand(2, 4)

    @ray.remote(num_cpus=0)
    class Trainer:
        def __init__(self):
            torch.manual_seed(0)
            self.model = Gpt(prompt_ms=100)
            self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.1)

        def update(self, answers):
            (loss := self.model(answers, answers)).backward()
            self.optimizer.step()
            return loss.detach()

    ray.init(include_dashboard=False, _node_ip_address="127.0.0.1", object_store_memory=100 << 20)
    workers, trainer = [Rollout.remote() for _ in range(2)], Trainer.remote()
    timed(lambda: ray.get(trainer.update.remote(torch.cat(ray.get([each.sample.remote() for each in workers])))), 12)
    ray.shutdown()


planted.start()
globals()[sys.argv[1]]()
if dist.is_initialized():
    planted.finish()
