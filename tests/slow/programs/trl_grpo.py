"""Two real GRPO steps of a random two-layer model, with one sync and one async reward function."""

import os
import tempfile

from datasets import Dataset
from huggingface_hub import hf_hub_download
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


def main():
    set_seed(0)
    path = os.path.dirname(hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "config.json", local_files_only=True))
    config = AutoConfig.from_pretrained(path, num_hidden_layers=2, hidden_size=36, intermediate_size=64, head_dim=4)
    data = Dataset.from_list(
        [{"prompt": [{"role": "user", "content": f"What is {i}+7?"}], "answer": str(i + 7)} for i in range(4)]
    )
    with tempfile.TemporaryDirectory() as work:
        trainer = GRPOTrainer(
            model=AutoModelForCausalLM.from_config(config).float(),
            processing_class=AutoTokenizer.from_pretrained(path),
            reward_funcs=[length_reward, answer_reward],
            train_dataset=data,
            args=GRPOConfig(
                output_dir=work,
                use_cpu=True,
                bf16=False,
                max_steps=2,
                per_device_train_batch_size=8,
                num_generations=4,
                max_completion_length=8,
                logging_steps=1,
                save_strategy="no",
                report_to=os.environ.get("REPORT_TO", "none"),
                disable_tqdm=True,
                gradient_checkpointing=False,
            ),
        )
        trainer.train()
    print([(log["loss"], log["reward"]) for log in trainer.state.log_history if "loss" in log])
    print(f"steps={trainer.state.global_step} rollouts={len(scored)} reward_calls={len(reward_calls)}")


if __name__ == "__main__":
    main()
