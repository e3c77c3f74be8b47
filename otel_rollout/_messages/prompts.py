"""Finds the prompt, the model and the token limit among a call's arguments."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from otel_rollout._messages.chat import is_message, read_messages, read_parts
from otel_rollout._messages.message import Message, raw_message, text_message
from otel_rollout._messages.values import first, is_placeholder, items, members, string

_CHATS = ("messages", "raw_prompt", "input", "contents", "conversation", "chat")
_TEXTS = ("prompt", "input", "contents", "messages", "prompt_text", "prompts", "text", "inputs", "text_inputs")
_QUESTIONS = ("user_prompt", "user_message", "message", "question", "query", "user_input", "content")
_SYSTEMS = ("system", "instructions", "system_instruction", "systemInstruction", "system_prompt", "system_message")
_NOT_TEXTS = ("model", "id", "name", "key", "url", "path", "role", "mode", "device", "client", "stop", *_SYSTEMS)
ID_ARGUMENTS = ("prompt_ids", "input_ids", "prompt_token_ids")
_LIMITS = ("max_completion_tokens", "max_tokens", "max_new_tokens", "max_output_tokens", "maxOutputTokens")
_LIMITS_ELSEWHERE = ("max_tokens_to_sample", "num_predict", "n_predict")
_OPTIONS = frozenset(
    (
        *("kwargs", "sampling_params", "config", "generation_config", "generationConfig", "request", "params", "body"),
        *("payload", "options", "extra_body", "model_settings", "gen_kwargs", "generate_kwargs", "req", "obj"),
    )
)
# These hold chats or text that are not what the model was given.
_NOT_PROMPTS = ("tools", "functions", "response_format", "metadata", "stop", "prediction")

# Arguments that have none of these names tell `read_request` nothing.
REQUEST_ARGUMENTS = frozenset(("model", "model_name", *_LIMITS, *_LIMITS_ELSEWHERE, *_OPTIONS))

Reader = Callable[[Sequence[Any]], list[Message]]


class Request(NamedTuple):
    model: str | None = None
    token_limit: int | None = None


def read_request(arguments: Any) -> Request:
    model, limit = None, None
    sources = [members(arguments)]
    for position, source in enumerate(sources):
        model = model or string(first(source, "model", "model_name")) or None
        if limit is None:
            # The clients pass a sentinel for a limit that was not given.
            for name in _LIMITS + _LIMITS_ELSEWHERE:
                if type(value := source.get(name)) is int and value > 0:
                    limit = value
                    break
        if (model and limit) or position > 8:
            break
        if type(source) is dict:
            sources += [members(value) for name, value in source.items() if name in _OPTIONS and value is not None]
        elif (options := first(source, "sampling_params", "config")) is not None:
            sources.append(members(options))
    return Request(model, limit)


def _positional(values: Any) -> dict[str, Any]:
    texts = [value for value in values if isinstance(value, str)]
    return {"prompt": texts[0] if len(texts) == 1 else None, **{str(at): value for at, value in enumerate(values)}}


def _scopes(arguments: dict[str, Any]) -> list[dict[str, Any]]:
    """The arguments, then the objects in them, outermost first."""
    scopes = level = [arguments]
    for _ in range(3):
        level = level and [
            _positional(value) if name == "args" and items(value) else value
            for scope in level
            for name, value in scope.items()
            if name not in _NOT_PROMPTS and (isinstance(value, dict) or (name == "args" and items(value)))
        ]
        scopes = scopes + level
    return scopes


def _as_chat(value: Any, read: Reader) -> list[Message] | None:
    values = items(value)
    if len(values) == 1 and items(values[0]) and not is_message(values[0]):  # a batch of one
        values = values[0]
    return read(values) if values and (is_message(values[0]) or is_message(values[-1])) else None


def _as_turn(name: str, value: Any) -> list[Message] | None:
    if len(items(value)) == 1 and isinstance(value[0], str):
        value = value[0]
    if isinstance(value, str):
        return [raw_message(value) if is_placeholder(value) else text_message("user", value)] if value else None
    if isinstance(value, dict):
        return read_messages([value]) if is_message(value) else None
    if items(value) and (name in ("contents", "content") or members(value[0]).get("type") in ("text", "image_url")):
        return read_parts("user", value)
    return None


def _find_chat(scopes: list[dict[str, Any]], read: Reader) -> list[Message] | None:
    for scope in scopes:
        for name in _CHATS:
            if name in scope and (chat := _as_chat(scope[name], read)):
                return chat
    for scope in scopes:
        for name, value in scope.items():
            if name not in _NOT_PROMPTS and (chat := _as_chat(value, read)):
                # As in chat(history, message).
                return chat + (_find_turn([scope], ("prompt", *_QUESTIONS)) or [] if "history" in str(name) else [])
    return None


def _find_turn(scopes: list[dict[str, Any]], names: tuple[str, ...]) -> list[Message] | None:
    for scope in scopes:
        for name in names:
            if name in scope and (turn := _as_turn(name, scope[name])):
                return turn
    return None


def read_prompt(arguments: Any, output: Any = None, read: Reader = read_messages) -> list[Message]:
    """`output` supplies the text of a prompt that was given as token ids."""
    if not isinstance(arguments, dict):
        arguments = {} if arguments is None else {"prompt": arguments}
    scopes = _scopes(arguments)
    messages = _find_chat(scopes, read)
    if messages is None and (decoded := string(members(output).get("prompt_text"))):
        return [text_message("user", decoded)]
    echoed = {"prompt": string(members(output).get("prompt"))}
    messages = messages or _find_turn([*scopes, echoed], _TEXTS + _QUESTIONS)
    if messages is None:
        given = {name: value for name, value in arguments.items() if value not in (None, {}, [])}
        texts = [value for name, value in given.items() if isinstance(value, str) and not name.endswith(_NOT_TEXTS)]
        # Text under an unknown name is the prompt only if nothing else could be.
        if len(texts) != 1 or any(isinstance(value, list) or name in ID_ARGUMENTS for name, value in given.items()):
            return [raw_message(given)] if given else []
        messages = _as_turn("", texts[0]) or []
    system = next((value for scope in scopes for name in _SYSTEMS if (value := scope.get(name))), None)
    if not isinstance(system, (str, list, dict)) or system in ("NOT_GIVEN", "<Omit>"):
        return messages
    instructions = [] if isinstance(system, str) and is_placeholder(system) else read_parts("system", system)
    return messages if messages[:1] == instructions else instructions + messages
