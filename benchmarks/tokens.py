"""Writes real token ids to a file: Python's own documentation and source, under SmolLM2's tokenizer."""

import array
import os
import sys
from pathlib import Path


def tokenizer():
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")


if __name__ == "__main__":
    library = Path(os.__file__).parent
    texts = [
        file.read_text(errors="replace") for file in [library / "pydoc_data/topics.py", *sorted(library.glob("*.py"))]
    ]
    encoded = tokenizer()(texts, add_special_tokens=False, verbose=False)["input_ids"]
    Path(sys.argv[1]).write_bytes(array.array("I", [token for ids in encoded for token in ids]).tobytes())
