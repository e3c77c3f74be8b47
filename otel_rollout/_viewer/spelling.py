"""The text of each token. A run keeps ids and whole texts, so this takes the model's tokenizer."""

from collections.abc import Sequence
from pathlib import Path

from otel_rollout._journal.layout import RunError
from otel_rollout._viewer.queries.tokens import Spelling

_CONTEXT = 6


def load_spelling(path: Path) -> Spelling:
    """`path` is a tokenizer.json, or a folder that has one."""
    file = path / "tokenizer.json" if path.is_dir() else path
    try:
        from tokenizers import Tokenizer
    except ImportError:
        raise RunError("--tokenizer needs the tokenizers package: pip install tokenizers") from None
    try:
        tokenizer = Tokenizer.from_file(str(file))
        if hasattr(tokenizer, "compile"):  # from tokenizers 1.0 on
            tokenizer = tokenizer.compile()
    except Exception as error:
        raise RunError(f"{file} cannot be read as a tokenizer.json: {error}") from None

    def decode(ids: Sequence[int]) -> str:
        return str(tokenizer.decode(ids, skip_special_tokens=False))

    def spell(ids: Sequence[int]) -> list[str] | None:
        """A character that takes several tokens stands at the last of them."""
        if not all(type(id) is int and 0 <= id < 2**31 and tokenizer.id_to_token(id) is not None for id in ids):
            return None
        texts, context, done = [], 0, 0
        for end in range(1, len(ids) + 1):
            # With the tokens before it, since some tokenizers drop a first token's space.
            text = decode(ids[context:end])
            if text.endswith("\ufffd") and end - done < _CONTEXT and end < len(ids):
                texts.append("")
            else:
                texts.append(text[len(decode(ids[context:done])) :])
                context, done = done, end
        return texts

    return spell
