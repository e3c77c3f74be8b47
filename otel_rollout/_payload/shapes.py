"""What tells a credential from task data: the name that it goes by, and the look of its value."""

import numbers
import re
from itertools import islice

MASK = "[masked]"

# Verdicts on a key. NAMED_BESIDE is the "value" of {"name": ..., "value": ...}.
SAFE, SECRET, SECRET_IF_OPAQUE, LISTED, KEPT, NAMED_BESIDE = range(6)

SECRET_ENDING = re.compile(
    r"(apikeys?|authorization|password|passwd|passphrase|secrets?|credentials?|cookies?"
    r"|(secret|access|private|subscription|account|signing)key"
    r"|(access|auth|api|bearer|refresh|session|security|tracking|hf|hub|github|private)token)$"
)
# The last word of every name that can hold a credential, in a URL's query too.
LAST_WORDS = (
    *("key", "keys", "token", "authorization", "auth", "password", "passwd", "passphrase", "pass", "pwd", "secret"),
    *("secrets", "credential", "credentials", "cookie", "cookies", "sig", "signature", "jwt"),
)
TYPE_NAMES = frozenset(("string", "str", "integer", "int", "number", "boolean", "bool", "object", "array", "null"))
SCHEME = r"(?i:Bearer|Basic|Token|Digest|Negotiate|ApiKey|Api-Key|Key|Bot|OAuth|AWS4-HMAC-SHA256)"

ONE_LONG_WORD = re.compile(r"[A-Za-z0-9_.=+/~:|-]{12,4096}")
_ISSUED = re.compile(rf"(sk|pk|rk|glpat|xox[a-z])-|(hf|gh[pousr]|github_pat|sk|gsk)_|eyJ|AKIA|AIza|dapi|{SCHEME} \S")
_CAMEL_CASE = re.compile(r"[._]?[a-z]{0,20}(?:\d{0,2}[A-Z][a-z]{2,20}){1,8}(?:\d{1,2}[dD]?)?")
_DIGIT, _LETTER, _CASE_CHANGE = re.compile(r"\d"), re.compile("[A-Za-z]"), re.compile("[a-z][A-Z]")
_PLAIN_WORDS = re.compile(r"[A-Za-z_]{0,40}")
_SCHEMA_WORDS = ("$ref", "anyOf", "oneOf", "allOf", "properties", "enum")


def letters_of(key: str) -> str:
    return re.sub(r"[\W_]", "", key.lower())


def has_letters_and_digits(text: str) -> bool:
    return _DIGIT.search(text) is not None and _LETTER.search(text) is not None


def is_plain_word(text: str) -> bool:
    return _PLAIN_WORDS.fullmatch(text) is not None


def is_opaque(text: str) -> bool:
    """Made by a machine: no word, identifier or rule of dashes that a tokenizer or a parser might show."""
    if len(text) < 12:
        return False
    text = text[:200]
    if _ISSUED.match(text):
        return True
    if not ONE_LONG_WORD.fullmatch(text) or _CAMEL_CASE.fullmatch(text):
        return False
    if text.isalpha() and len(text) >= 32:
        return True
    return has_letters_and_digits(text) or len(_CASE_CHANGE.findall(text)) * 5 > len(text)


def _is_schema(value: dict[object, object]) -> bool:
    kind = value.get("type")
    if type(kind) is list and kind:
        kind = kind[0]
    if type(kind) is str and kind in TYPE_NAMES:
        return "value" not in value
    return any(word in value for word in _SCHEMA_WORDS) or (len(value) == 1 and "description" in value)


def is_task_data(value: object, depth: int = 0) -> bool:
    """Under a credential's name, yet none: a count, a flag, a schema, or a container of only those."""
    if isinstance(value, str):
        return not value or value in TYPE_NAMES
    if value is None or isinstance(value, numbers.Number):
        return True
    if isinstance(value, dict) and _is_schema(value):
        return True
    if isinstance(value, dict | list | tuple):
        items = value.values() if isinstance(value, dict) else value
        return depth < 2 and all(is_task_data(item, depth + 1) for item in islice(items, 8))
    kind = str(getattr(value, "dtype", "")) if hasattr(type(value), "dtype") else ""
    return any(name in kind for name in ("int", "float", "bool"))
