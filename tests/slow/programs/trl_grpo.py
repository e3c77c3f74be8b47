"""Two real GRPO steps of a random two-layer model, with one sync and one async reward function.

In one process the sampler has another temperature, and TRL masks what is cut off or too unlike its own logprobs.
"""

import json
import os
import tempfile

import torch
from datasets import Dataset
from device_reads import count_device_reads
from huggingface_hub import hf_hub_download
from local_sampler import LocalSampler
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, set_seed
from trl import GRPOConfig, GRPOTrainer

scored, reward_calls = [], []


def length_reward(completions, **kwargs):
    scored.extend(completions)
    reward_calls.append("length")
    return [len(c[0]["content"]) / 100 for c in completions]


async def answer_reward(completions, answer, **kwargs):
    reward_calls.append("answer")
    return [float(a in c[0]["content"]) for c, a in zip(completions, answer, strict=True)]


def send_weights(copy, trainer):
    copy.load_state_dict(trainer.model.state_dict())
    # Not in the first step, since TRL's logged figures are from before this mask.
    trainer.vllm_importance_sampling_clip_min = 0.5 if trainer.state.global_step else None
    return 0.9


def tiny_model(config):
    model = AutoModelForCausalLM.from_config(config).float()
    with torch.no_grad():  # about half of its completions then end before the limit
        model.model.embed_tokens.weight[:, 0] = 0.1
        model.model.embed_tokens.weight[config.eos_token_id, 0] = 4.6
    return model


def main():
    set_seed(0)
    micro_batches = 2 if "RANK" in os.environ else 1
    path = os.path.dirname(hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "config.json", local_files_only=True))
    config = AutoConfig.from_pretrained(path, num_hidden_layers=2, hidden_size=36, intermediate_size=64, head_dim=4)
    data = Dataset.from_list(
        [{"prompt": [{"role": "user", "content": f"What is {i}+7?"}], "answer": str(i + 7)} for i in range(4)]
    )
    with tempfile.TemporaryDirectory() as work:
        trainer = GRPOTrainer(
            model=tiny_model(config),
            processing_class=AutoTokenizer.from_pretrained(path),
            reward_funcs=[length_reward, answer_reward],
            train_dataset=data,
            args=GRPOConfig(
                output_dir=work,
                use_cpu=True,
                bf16=False,
                max_steps=2,
                per_device_train_batch_size=8 // micro_batches,
                gradient_accumulation_steps=micro_batches,
                mask_truncated_completions=True,
                run_name="sums",
                hub_token="hf_abcdefghijklmnopqrstuvwxyz01234567",
                num_generations=4,
                max_completion_length=8,
                logging_steps=1,
                save_strategy="no",
                report_to=os.environ.get("REPORT_TO", "none"),
                disable_tqdm=True,
                gradient_checkpointing=False,
            ),
        )
        if "RANK" not in os.environ:
            LocalSampler(trainer, send_weights)
        reads = count_device_reads(on_host=[trainer.reward_weights])
        trainer.train()
    print(json.dumps(reads))
    print([(log["loss"], log["reward"]) for log in trainer.state.log_history if "loss" in log])
    print(f"steps={trainer.state.global_step} rollouts={len(scored)} reward_calls={len(reward_calls)}")


if __name__ == "__main__":
    main()
