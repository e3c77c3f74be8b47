"""One real step of SFT and one of DPO, on the files that `dataset` wrote."""

import json
import os

from datasets import load_dataset
from huggingface_hub import hf_hub_download
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer
from trl.chat_template_utils import qwen3_chat_template

path = os.path.dirname(hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "config.json", local_files_only=True))
config = AutoConfig.from_pretrained(path, num_hidden_layers=2, hidden_size=36, intermediate_size=64, head_dim=4)
AutoModelForCausalLM.from_config(config).float().save_pretrained("model")
tokenizer = AutoTokenizer.from_pretrained(path)
tokenizer.chat_template = qwen3_chat_template  # it has tools
options = {
    "use_cpu": True,
    "bf16": False,
    "max_steps": 1,
    "per_device_train_batch_size": 2,
    "report_to": "none",
    "save_strategy": "no",
}
found = {}
for name, trainer_class, config_class in (("sft", SFTTrainer, SFTConfig), ("preference", DPOTrainer, DPOConfig)):
    data = load_dataset("json", data_files=f"{name}.jsonl", split="train", cache_dir="cache")
    trainer = trainer_class(
        "model", args=config_class("out", **options), train_dataset=data, processing_class=tokenizer
    )
    ids = trainer.train_dataset[0]["input_ids" if name == "sft" else "chosen_ids"]
    found[name] = {"loss": trainer.train().training_loss, "rows": len(data), "text": tokenizer.decode(ids)}
print(json.dumps(found))
