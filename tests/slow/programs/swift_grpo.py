"""Two real GRPO steps of a random two-layer model through ms-swift's own entry point, with its filters on."""

import json
from pathlib import Path

from device_reads import count_device_reads
from huggingface_hub import hf_hub_download
from swift.arguments import RLHFArguments
from swift.pipelines import rlhf_main
from swift.rewards import ORM, orms
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig, set_seed

scored = []


class Length(ORM):
    """The same for all completions of one prompt, which dynamic sampling therefore drops."""

    def __call__(self, completions, number, **kwargs):
        scored.extend(completions)
        return [len(text) / 100 if each else 0.0 for text, each in zip(completions, number, strict=True)]


if __name__ == "__main__":
    set_seed(0)
    source = Path(hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "config.json", local_files_only=True)).parent
    config = AutoConfig.from_pretrained(source, num_hidden_layers=2, hidden_size=36, intermediate_size=64, head_dim=4)
    model = AutoModelForCausalLM.from_config(config).float()
    # So that about half of the completions end before the limit.
    model.generation_config = GenerationConfig(
        eos_token_id=2, pad_token_id=2, sequence_bias=[[[2], 3.3]], min_new_tokens=2
    )
    model.save_pretrained("tiny")
    AutoTokenizer.from_pretrained(source).save_pretrained("tiny")
    rows = ({"messages": [{"role": "user", "content": f"What is {i}+7?"}], "number": i} for i in range(4))
    Path("data.jsonl").write_text("\n".join(map(json.dumps, rows)))
    orms["length"] = Length
    arguments = RLHFArguments(
        rlhf_type="grpo",
        model="tiny",
        model_type="llama",
        template="chatml",
        tuner_type="full",
        torch_dtype="float32",
        dataset=["data.jsonl"],
        reward_funcs=["length"],
        use_cpu=True,
        use_hf=True,
        max_steps=2,
        per_device_train_batch_size=8,
        gradient_accumulation_steps=1,
        num_generations=4,
        max_completion_length=6,
        beta=0.0,
        dynamic_sample=True,
        overlong_filter=True,
        top_entropy_quantile=0.5,
        log_entropy=True,
        logging_steps=1,
        log_completions=True,
        output_dir="out",
        save_strategy="no",
        report_to=["none"],
        run_name="sums",
        dataloader_num_workers=0,
        gradient_checkpointing=False,
    )
    reads = count_device_reads()
    logs = rlhf_main(arguments)["log_history"]
    print(json.dumps({"scored": len(scored), "reads": reads, "logs": [log for log in logs if "reward" in log]}))
