"""One model of chat messages, read from any library's shapes without importing that library.

A rollout's transcript is made from its `llm` and `tool` spans. The root span's input is `{"messages": [...]}`, the
prompt that the rollout began with. Its output has the same form, and holds the policy's whole conversation, with each
message once. MLflow and Weave get those. `show`, the viewer and the `messages` view also have the judges' calls.

| A message's key | Holds |
|---|---|
| `role` | `system`, `user`, `assistant` or `tool`. Another role that the caller gave is kept. |
| `content` | A string. A message with an image has a list of `text` and `image_url` parts. |
| `reasoning` | The model's reasoning, if the provider gives it apart. `<think>` tags stay in `content`. |
| `tool_calls` | A list of `{"id", "type": "function", "function": {"name", "arguments"}}`. `arguments` is JSON text. |
| `tool_call_id`, `name` | The call that a tool's result answers, and the tool, where they are known. |

These shapes are read. The chat may come under any argument's name, inside a dict, or through `**kwargs`.

| From | Prompts and replies | Streams |
|---|---|---|
| OpenAI, LiteLLM | Chat, completions, and the Responses API's items | Chunks and events |
| Anthropic | Messages, `system`, and thinking, tool and image blocks | Events |
| Gemini | `contents`, parts and candidates | Chunks |
| LangChain | Messages, pairs and results | Message chunks |
| vLLM, SGLang | `RequestOutput`, and `text` with `meta_info` | Growing or incremental outputs |
| Plain text | A string in and a string out | Strings, as pieces or as all the text so far |

A value of an unknown shape becomes a tool's message named `raw_data`, whose role is shown as `raw`. It is never shown
as the model's reply. If a rollout cannot be parsed at all, each call's input and output is shown in this way, and the
trace's `parse_error` holds the reason. A rollout with no readable model call gets its first op's input and its last
op's output, if they have at most 4,096 characters.

The root's output holds only the calls of the root's own process. Content that a library sends as log records, and not
on its spans, is not read.

### Token ids

Ids are read from `prompt_ids`, `input_ids` or `prompt_token_ids`, and from an output's `token_ids`, `response_ids`,
`output_ids` or `completion_ids`. A bare list of ids as a result is raw data, since it may or may not repeat the prompt.

The tokenizer is the `tokenizer` attribute of the method's object, or else the framework's, or else the one given to
`configure`. The recorded output gains `prompt_text`, `response_text`, and any `special_tokens`. An output that is not
an object moves under the key `value` to make room for them. Messages leave out the special tokens and the role names
after them, and text between two replies has the role `tool`. If masking changes the text, the span's ids and those of
the rollout's later calls are left out, since they would spell the secret.

The op never waits for the decoding. A fast tokenizer of Hugging Face's is stored in the run once, and another process
decodes with it. A background thread in the training process decodes instead if the tokenizer is of another kind, or if
you use a `mask` function, an exporter object or a tracer provider of your own. If that thread falls four million tokens
behind, it skips text and says so once. A transcript that it makes stops at about 32 MB, and a kill can keep it from
the backends. `show` still builds it from the spans.

### Drift

A turn's prompt ids should begin with the prompt and the generated ids of the same op's previous turn. If they do not,
the model will be trained on tokens that it did not see. This is called drift, and `rollout.drift_position` is the first
token that differs. It is checked while recording, and so also where ids are cut or content is not captured.

Sampling a prompt again is not drift. Nor is going on with one of the last 16 sampled replies. Nor is a new
conversation, such as a sub-task, whose prompt parts from the old one's first prompt and lacks the end of its last
reply.

### Threads

A thread is a series of model calls in which each prompt continues the call before it. A call that continues none begins
a new thread: a compacted history, a template that dropped earlier thinking, a sub-agent, a second sample of one prompt,
or a request that relies on the server's memory. A thread holds only the messages that no earlier thread has. Its source
is `judge` if it runs under a `reward` op, and otherwise `policy`. The policy's threads are numbered from 0, and the
judges' follow.

Of nested `llm` spans the innermost gives the messages, unless only the outer one is readable or the inner one is the
same request as token ids. A tool's result is taken from the next prompt, or from its span if no prompt follows.

`show` and the view build threads from the stored spans, so they include calls that ran in other processes or after the
root ended. They use the root's output if it was set by hand or by a framework, or has a reply that the spans lack.

### Token counts

Counts are the provider's own. Input tokens include cached ones, and output tokens include reasoning and every choice.
Without a provider's count, ids are counted, less what `attention_mask`, `response_mask` or the tokenizer's padding id
leaves out. A call has hit the length limit if its finish reason says so, or if one choice reached the requested limit
and the model did not stop by itself.
"""

from otel_rollout._messages.chat import first_user_text, read_messages
from otel_rollout._messages.foreign_spans import ForeignSpan, read_foreign_counts, read_foreign_span
from otel_rollout._messages.message import Message, content_text, is_raw, message_row, message_text
from otel_rollout._messages.prompts import Request, read_prompt, read_request
from otel_rollout._messages.replies import engine_output_as_data, read_reply
from otel_rollout._messages.rollout_threads import SpanData, threads_of
from otel_rollout._messages.streams import StreamAssembler, is_stream_chunk
from otel_rollout._messages.threads import JUDGE, POLICY, Thread, Threads
from otel_rollout._messages.token_counts import count_tokens, sequence_lengths
from otel_rollout._messages.usage import Usage, read_usage

# From recorded JSON:
#     read_prompt            the messages in a call's arguments
#     read_reply             the choices in its output, each a list of messages
#     read_messages          a list of messages in any shape
#     read_foreign_span      another library's span as a model call or a tool call
#     Threads                a rollout's calls as threads, with each message once
#     threads_of             the same from its spans, each given as SpanData
#
# From live objects too, and cheap:
#     read_request           the model and the token limit that were asked for
#     read_usage             counts, finish reasons, and whether the limit was hit
#     read_foreign_counts    the kind and the counts of another library's span
#     count_tokens           ids without padding; sequence_lengths gives them for each row
#     is_stream_chunk        whether a value is a piece of a reply
#     StreamAssembler        pieces in, one reply out
#     engine_output_as_data  vLLM's output in a form that the encoder can record
#
# For showing:
#     message_text           a whole message for a terminal; content_text gives only its content
#     message_row            role, text, reasoning and tool calls
#     first_user_text        the question in a chat
#     is_raw                 whether a message stands for a shape that is not known
__all__ = [
    "JUDGE",
    "POLICY",
    "ForeignSpan",
    "Message",
    "Request",
    "SpanData",
    "StreamAssembler",
    "Thread",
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
    "threads_of",
]
