"""One model of chat messages, read from any library's shapes without importing that library.

A message is a dict in OpenAI's chat form: `role`, `content`, and when present `reasoning`, `tool_calls`,
`tool_call_id` and `name`.

From recorded JSON:
    read_prompt            the messages in a call's arguments
    read_reply             the choices in its output, each a list of messages
    read_messages          a list of messages in any shape
    read_foreign_span      another library's span as a model call or a tool call
    Threads                a rollout's calls as threads, with each message once as an Entry
    RolloutThreads         the same from its spans, each given as SpanData

From live objects too, and cheap:
    read_request           the model and the token limit that were asked for
    read_usage             counts, finish reasons, and whether the limit was hit
    read_foreign_counts    the kind and the counts of another library's span
    count_tokens           ids without padding; sequence_lengths gives them for each row
    is_stream_chunk        whether a value is a piece of a reply
    StreamAssembler        pieces in, one reply out
    engine_output_as_data  vLLM's output in a form that the encoder can record

For showing:
    message_text           a whole message for a terminal; content_text gives only its content
    message_row            role, text, reasoning and tool calls
    first_user_text        the question in a chat
    is_raw                 whether a message stands for a shape that is not known
"""

from otel_rollout._messages.chat import first_user_text, read_messages
from otel_rollout._messages.foreign_spans import ForeignSpan, read_foreign_counts, read_foreign_span
from otel_rollout._messages.message import Message, content_text, is_raw, message_row, message_text
from otel_rollout._messages.prompts import Request, read_prompt, read_request
from otel_rollout._messages.replies import engine_output_as_data, read_reply
from otel_rollout._messages.rollout_threads import JUDGE, POLICY, RolloutThreads, SpanData
from otel_rollout._messages.streams import StreamAssembler, is_stream_chunk
from otel_rollout._messages.threads import Entry, Threads
from otel_rollout._messages.token_counts import count_tokens, sequence_lengths
from otel_rollout._messages.usage import Usage, read_usage

__all__ = [
    "JUDGE",
    "POLICY",
    "Entry",
    "ForeignSpan",
    "Message",
    "Request",
    "RolloutThreads",
    "SpanData",
    "StreamAssembler",
    "Threads",
    "Usage",
    "content_text",
    "count_tokens",
    "engine_output_as_data",
    "first_user_text",
    "is_raw",
    "is_stream_chunk",
    "message_row",
    "message_text",
    "read_foreign_counts",
    "read_foreign_span",
    "read_messages",
    "read_prompt",
    "read_reply",
    "read_request",
    "read_usage",
    "sequence_lengths",
]
