"""Training writes ids only, and the shipper makes their text."""

import json
import random
import shutil
import signal

import pytest

from otel_rollout import rollout_trace_attr, rollout_trace_op
from otel_rollout._index import stored_tokenizers
from otel_rollout._index.raw_segments import Folder
from otel_rollout._journal.formats import open_raw
from otel_rollout._journal.layout import RunDir
from otel_rollout._journal.v2 import writer
from otel_rollout._viewer.queries.tokens import token_view
from otel_rollout._viewer.spelling import stored_spelling
from otel_rollout.analysis import open_run
from tests.support.workspace import eventually, notices

KEY = "sk-abcdefghijklmnopqrstuvwxyz0123456789"
LETTERS = """
    import json, threading
    from tokenizers import Tokenizer
    model = {"type": "BPE", "vocab": {chr(code): code for code in range(128)}, "merges": []}
    letters = Tokenizer.from_str(json.dumps({"version": "1.0", "added_tokens": [], "decoder": {"type": "Fuse"}, "model": model}))
    class Unsaveable:
        def decode(self, ids): return bytes(ids).decode()
    @rollout_trace_op(kind="llm", name="generate", ignore=["say"])
    def generate(prompt_ids, say):
        return {"token_ids": list(say() if callable(say) else say), "log_probs": [-0.5]}
"""
CONVERSATION = f"""
    from otel_rollout.integrations import record_rollout
    with rollout_trace_attr(0, 1, 0):
        generate(list(b"Add."), b"tool")
        generate(list(b"Add.tool3"), b"Three.")
    with rollout_trace_attr(1, 1, 0):
        generate(list(b"Use {KEY} now."), b"No.")
    whole = record_rollout(sample_index=2, step=1)
    whole.set_tokens(list(b"Key?"), list(b"It is {KEY}"), [1] * {len(KEY) + 6})
    whole.end()
    print(any(each.name == "otel_rollout decoder" for each in threading.enumerate()))
"""
WAYS = {
    "the shipper": "tokenizer=letters",
    "a mask function": "tokenizer=letters, mask=lambda value: value",
    "a tokenizer that cannot be saved": "tokenizer=Unsaveable()",
}


@pytest.mark.extras
@pytest.mark.parametrize("way", WAYS)
def test_every_way_of_decoding_gives_the_same_text_and_no_ids_of_a_credential(work, receiver, way):
    is_decoded_in_training = work.python(f"{LETTERS}\n    configure({WAYS[way]})\n{CONVERSATION}").stdout.strip()
    assert is_decoded_in_training == str(way != "the shipper")
    work.settle()
    roots = [[each["content"] for each in span.output["messages"]] for span in receiver.of_kind("rollout")]
    assert roots == [["Add.", "tool", "3", "Three."], ["Use [masked] now.", "No."], ["Key?", "It is [masked]"]]
    _, second, masked = receiver.of_kind("llm")
    assert (second.input, second.output["prompt_text"]) == ({"prompt_ids": list(b"Add.tool3")}, "Add.tool3")
    assert masked.output["log_probs"] == [-0.5]
    stored = {span_id: json.loads(output) for span_id, output in work.sql("SELECT span_id, output FROM spans")}
    assert stored == {span.span_id: span.output for span in receiver.spans}
    everything = f"{receiver.bodies} {work.sql('spans')} {work.sql('messages')}"
    assert KEY not in everything and ",".join(map(str, KEY[3:12].encode())) not in everything
    assert "rollout.pending" not in everything
    if way == "the shipper":
        with open_run(work.traces) as run:
            trace = run.trace(second.trace_id)
        stretches = token_view(trace, stored_spelling(work.host.run, trace))["stretches"]
        assert stretches[1]["texts"] == list("tool")


@pytest.mark.extras
def test_a_killed_rollout_has_its_text_and_a_lost_tokenizer_is_named(work, receiver):
    stuck = """
    configure(tokenizer=letters)
    with rollout_trace_attr(0, 1, 0):
        generate(list(b"Add."), b"tool")
        generate(list(b"Add.tool3"), lambda: (print(), time.sleep(600)))
    """
    process = work.spawn(LETTERS + stuck)
    assert work.sql("SELECT outcome, prompt, reply FROM rollouts") == [("open", "Add.", "tool")]
    shutil.copytree(work.traces, copy := work.path / "copy", ignore=shutil.ignore_patterns("tokenizers"))
    assert "is missing from" in notices(work.cli("show", "--sample", 0, "--dir", copy).stderr)[0]
    process.send_signal(signal.SIGKILL)
    (root,) = eventually(lambda: receiver.of_kind("rollout"))
    assert [each["content"] for each in root.output["messages"]] == ["Add.", "tool", "3"]


def test_a_root_has_the_turns_that_went_to_later_segments(captured, monkeypatch):
    for name in ("SEGMENT_BYTES", "SEGMENT_HARD_BYTES", "_SMALLEST_SEGMENT_BYTES"):
        monkeypatch.setattr(writer, name, 2000)
    ask, chat = rollout_trace_op(lambda messages: f"reply {len(messages)}" * 30, kind="llm"), []
    with rollout_trace_attr():
        for turn in range(10):
            chat.append({"role": "user", "content": f"question {turn}"})
            chat.append({"role": "assistant", "content": ask(chat)})
    first, *later = (host := captured._session.writer().host).raw_segments()
    Folder(host).advance(first)
    with open_raw(first) as reader:
        (root,) = (span.whole() for span in reader.spans() if span.kind == "rollout")
    assert later and json.loads(root.output) == {"messages": chat}


@pytest.mark.extras
def test_a_stored_byte_level_tokenizer_gives_the_text_that_the_real_one_does(tmp_path):
    from tokenizers import Tokenizer

    # A character for each byte comes first. Ids 256 and 257 are "é" and the first two bytes of "你".
    tokens = [*map(chr, [*range(33, 127), *range(161, 173), *range(174, 324)]), "Ã©", "ä½", "Ġthe"]
    model = {"type": "BPE", "vocab": {token: number for number, token in enumerate(tokens)}, "merges": []}
    decoder = {"type": "ByteLevel", "add_prefix_space": True, "trim_offsets": True, "use_regex": True}
    source = Tokenizer.from_str(json.dumps({"version": "1.0", "added_tokens": [], "decoder": decoder, "model": model}))
    source.add_special_tokens(["<|end of turn|>"])
    real, run, rng = stored_tokenizers.PlainTokenizer(source), RunDir(tmp_path), random.Random(0)
    run.host().create()
    stored_tokenizers.store(run.host(), saved := stored_tokenizers.save(real))
    loaded = stored_tokenizers.load(run, saved.id)
    assert loaded.decode([256, 257, tokens.index("ł"), 258, 259]) == "é你 the<|end of turn|>"
    for _ in range(2000):
        ids = rng.choices([*range(0, 260, rng.choice((1, 60))), 256, 258, 259], k=rng.randrange(6))
        assert loaded.decode(ids) == real.decode(ids)
