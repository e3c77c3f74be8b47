import json

import pytest

from otel_rollout._payload.content_filter import ContentFilter
from otel_rollout._payload.encoder import MASK_FAILED, Encoder
from otel_rollout._payload.json_text import JsonText

OURS = {"rollout.kind": "tool", "sample_index": "a", "rollout.reward_part.secret": 1.0, "input.value": JsonText('"x"')}


def made(capture_content=True, **options):
    return ContentFilter(Encoder(8 << 20, **options), capture_content)


def test_credentials_and_listed_keys_are_masked_at_any_depth():
    given = {
        "http.request.header.authorization": ("Bearer abc",),
        "llm.input_messages.0.patient_id": 7,
        "rollout.annotation.patient_id": "x",
        "url.full": "https://example.org/?q=cat&token=abc123",
        "body": '{"rows": [{"patient_id": 7, "n": 1}]}',
        "nested": {"a": {"password": "p"}},
        "argv": ("run", "--api-key", "abc"),
        "untouched": '{"a":   1}',
    }
    content_filter = made(mask_keys=["patient_id", "secret"])
    found = content_filter.attributes(OURS | given)
    assert found == OURS | dict.fromkeys(given, "[masked]") | {
        "url.full": "https://example.org/?q=cat&token=[masked]",
        "body": '{"rows":[{"patient_id":"[masked]","n":1}]}',
        "nested": {"a": {"password": "[masked]"}},
        "argv": ("run", "--api-key", "[masked]"),
        "untouched": '{"a":   1}',
    }
    assert content_filter.attributes(found) == found
    assert type(found["input.value"]) is JsonText


def test_without_content_only_numbers_and_structure_stay():
    kept = OURS | {"llm.model_name": "m", "gen_ai.response.finish_reasons": ("stop",), "rollout.annotation.n": 2}
    dropped = {"output.value": "x", "ids": (1, 2), "rollout.annotation.judge": "x", "rollout.static_prefix": "x"}
    assert made(False).attributes(kept | dropped | {"rollout.made_up": "x"}) == kept
    assert made(False).text("private") == ""


def test_the_mask_function_gets_one_dict_of_the_content():
    seen = []

    def mask(value):
        seen.append(json.dumps(value))
        value["body"]["name"] = "someone"
        del value["note"]
        return value

    found = made(mask=mask).attributes(OURS | {"body": '{"name": "Ann"}', "note": "Ann", "tags": ("a",)})
    assert found == OURS | {"body": '{"name":"someone"}', "tags": ("a",)}
    assert seen == ['{"body": {"name": "Ann"}, "note": "Ann", "tags": ["a"]}']


@pytest.mark.parametrize(
    ("mask", "left"),
    [(lambda value: 1 / 0, {"note": MASK_FAILED}), (lambda value: "gone", {"note": "gone"}), (lambda value: None, {})],
)
def test_a_mask_function_that_gives_no_dict_leaves_no_content(mask, left):
    assert made(mask=mask).attributes(OURS | {"note": "Ann"}) == OURS | left
    assert made(mask=mask).text("Ann") == left.get("note", "")


def test_error_text_is_masked_both_ways():
    content_filter = made(mask=lambda text: text.replace("Ann", "someone"))
    assert content_filter.text("Ann sent api_key=abc") == "someone sent api_key=[masked]"
