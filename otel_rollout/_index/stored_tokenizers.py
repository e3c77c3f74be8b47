"""Keeps a job's tokenizer in its run, as the data of a tokenizer.json. Nothing in it is ever run as code."""

import functools
import gzip
import hashlib
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import orjson

from otel_rollout._base.interruptions import reraise_interruption
from otel_rollout._index.text_cache import TokenTexts, special_tokens
from otel_rollout._journal.files import make_folder, scratch_path
from otel_rollout._journal.layout import HostDir, RunDir, RunError

# A tokenizer that tidies spaces decodes this otherwise than its tokenizer.json does.
_PROBE = "It 's here , is n't it ?\n  é 你好 ."
_PROBED_IDS = 200


class PlainTokenizer:
    """A tokenizer of the `tokenizers` package, made to decode as those of transformers do: special tokens stay."""

    def __init__(self, tokenizer: Any, special: Sequence[str] | None = None) -> None:
        self.source = tokenizer
        self.compiled = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
        if special is None:
            special = [each.content for each in self.added_tokens().values() if each.special]
        self.all_special_tokens = list(special)

    def added_tokens(self) -> dict[int, Any]:
        is_before_version_1 = not hasattr(self.compiled, "added_tokens")
        return dict(self.compiled.get_added_tokens_decoder() if is_before_version_1 else self.compiled.added_tokens)

    def decode(self, ids: Sequence[int]) -> str:
        return str(self.compiled.decode(ids, skip_special_tokens=False))


class _ByteLevelTokenizer(PlainTokenizer):
    """Each token stands for fixed bytes, so its text is looked up, which is many times quicker than decoding."""

    def __init__(self, tokenizer: Any, special: Sequence[str]) -> None:
        super().__init__(tokenizer, special)
        self._texts = TokenTexts(super())

    def decode(self, ids: Sequence[int]) -> str:
        text = "".join(map(self._texts.__getitem__, ids))
        # A token that is only part of a character has no text of its own.
        return super().decode(ids) if "\ufffd" in text else text


def is_plain(tokenizer: Any) -> bool:
    return type(tokenizer).__module__.partition(".")[0] == "tokenizers"


def is_tokenizer(value: Any) -> bool:
    return callable(getattr(value, "decode", None)) or (is_plain(value) and hasattr(value, "compile"))


class SavedTokenizer(NamedTuple):
    id: str
    data: bytes


def _backend_of(tokenizer: Any) -> Any:
    """What does its decoding, if that can be written as data."""
    if isinstance(tokenizer, PlainTokenizer):
        return tokenizer.source if hasattr(tokenizer.source, "to_str") else None
    methods = (getattr(type(tokenizer), name, None) for name in ("decode", "_decode"))
    is_stock = all(getattr(each, "__module__", "").startswith("transformers.tokenization_utils") for each in methods)
    return getattr(tokenizer, "backend_tokenizer", None) if is_stock and "decode" not in vars(tokenizer) else None


def fingerprint(tokenizer: Any) -> tuple[object, ...] | None:
    """Equal for copies of a tokenizer, and far cheaper than saving it. None if it cannot be saved."""
    if (backend := _backend_of(tokenizer)) is None:
        return None
    plain = tokenizer if isinstance(tokenizer, PlainTokenizer) else PlainTokenizer(backend, ())
    size = plain.compiled.get_vocab_size(False)
    added = plain.added_tokens()
    ids = [*range(0, size, size // _PROBED_IDS + 1), *added]
    if plain is not tokenizer:
        ids += tokenizer.encode(_PROBE, add_special_tokens=False)
    text = plain.decode(ids)
    return (size, text, special_tokens(tokenizer)) if tokenizer.decode(ids) == text else None


def save(tokenizer: Any) -> SavedTokenizer:
    special = orjson.dumps(special_tokens(tokenizer))
    data = b'{"special_tokens":%b,"tokenizer":%b}' % (special, _backend_of(tokenizer).to_str().encode())
    return SavedTokenizer(hashlib.sha256(data).hexdigest()[:16], gzip.compress(data, compresslevel=1))


def store(host: HostDir, saved: SavedTokenizer) -> None:
    if (path := host.tokenizers / f"{saved.id}.json.gz").exists():
        return
    make_folder(host.tokenizers)
    draft = scratch_path(path)
    try:
        draft.write_bytes(saved.data)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def load(run: RunDir, tokenizer_id: str) -> PlainTokenizer:
    """Raises RunError, with the cause."""
    return _loaded(run.path, tokenizer_id)


@functools.lru_cache(maxsize=4)
def _loaded(run: Path, tokenizer_id: str) -> PlainTokenizer:
    files = [host.tokenizers / f"{tokenizer_id}.json.gz" for host in RunDir(run).hosts()]
    if not re.fullmatch("[0-9a-f]{16}", tokenizer_id) or not (file := next(filter(Path.exists, files), None)):
        raise RunError(f"the tokenizer {tokenizer_id[:20]} is missing from {run}")
    try:
        from tokenizers import Tokenizer

        stored = orjson.loads(gzip.decompress(file.read_bytes()))
        is_byte_level = (stored["tokenizer"].get("decoder") or {}).get("type") == "ByteLevel"
        kind = _ByteLevelTokenizer if is_byte_level else PlainTokenizer
        return kind(Tokenizer.from_str(orjson.dumps(stored["tokenizer"]).decode()), stored["special_tokens"])
    except ImportError:
        raise RunError("the job's tokenizer needs the tokenizers package here: pip install tokenizers") from None
    except Exception as error:
        reraise_interruption(error)
        raise RunError(f"{file} cannot be read: {error}") from None
