"""The `onset` check: a phrase, code or a tool call that was rare in the policy's output and became common."""

import math
from collections.abc import Iterator

from otel_rollout._journal.sql import literal
from otel_rollout.analysis._finding import CHANGES, EXAMPLES, LEARNS_A_TRICK, Finding, percent, quoted, step_range
from otel_rollout.analysis._findings.other_causes import PromptMix, goes_with
from otel_rollout.analysis._findings.phrases import Phrase, Rise, most_telling, rises, whole_phrase
from otel_rollout.analysis._findings.ramp import fit_ramp
from otel_rollout.analysis._findings.sample import Sample, share_of, tokens
from otel_rollout.analysis._findings.series import Series
from otel_rollout.analysis._findings.siblings import contest

_MOST_ONSETS, _MOST_COUNTED = 5, 10
_RARE, _COMMON, _GROWTH = 0.15, 0.15, 3
_HAS_PHRASE = "trace_id IN (SELECT trace_id FROM _with_phrase WHERE pattern = {})"


def with_any_onset() -> str:
    return "trace_id IN (SELECT trace_id FROM _with_phrase WHERE is_onset)"


def _length_explains(before: float, after: float, length_ratio: float) -> bool:
    """Every word is in more of the texts once they are longer."""
    return length_ratio > 1.3 and after < min(2.5 * (1 - math.pow(1 - before, length_ratio)), 0.9)


def _comes_with_length(sample: Sample, rise: Rise) -> bool:
    # One that was never seen may just have been too rare for the sample.
    share = ((rise.having & rise.before).bit_count() + 1) / (rise.before.bit_count() + 1)
    return _length_explains(share, share_of(rise.having, rise.after), sample.length_ratio(rise.before, rise.after))


def _measured(series: Series, phrase: Phrase, last_step: int) -> Finding | None:
    """On all the rollouts, not just the sample's."""
    pattern = literal(phrase.pattern)
    series.run.query(f"""
        INSERT INTO _with_phrase SELECT trace_id, {pattern}, false FROM _texts
        WHERE regexp_matches(written, {pattern}) AND trace_id IN (SELECT trace_id FROM {series.rollouts})""")
    has_phrase = _HAS_PHRASE.format(pattern)
    rows = series.run.tuples(f"""
        SELECT step, count(*) FILTER ({has_phrase}), count(*), sum(characters) FROM {series.rollouts}
        WHERE step IS NOT NULL AND characters IS NOT NULL GROUP BY step ORDER BY step""")
    steps, counts, totals, sizes = map(list, zip(*rows, strict=True))
    end = steps.index(last_step) + 1
    begin, top = fit_ramp(counts[:end], totals[:end])

    def share(first: int, stop: int) -> float:
        return float(sum(counts[first:stop]) / sum(totals[first:stop]))

    def told(first: int, stop: int) -> str:
        return f"in {step_range(steps[first], steps[stop - 1])}"

    before, after = share(0, begin), share(top, end)
    length_ratio = sum(sizes[top:end]) * sum(totals[:begin]) / max(sum(sizes[:begin]) * sum(totals[top:end]), 1)
    if before > _RARE or after < max(_COMMON, _GROWTH * before) or _length_explains(before, after, length_ratio):
        return None
    series.run.query(f"UPDATE _with_phrase SET is_onset = true WHERE pattern = {pattern}")
    against = contest(series, has_phrase)
    text = (
        f"{series.prefix}from step {steps[begin]} the policy took up {quoted(phrase.text, 160)}, which went from "
        f"{percent(before)} of rollouts {told(0, begin)} to {percent(after)} {told(top, end)}"
    )
    text += f" and back to {percent(share(end, len(steps)))} {told(end, len(steps))}" if steps[end:] else ""
    examples = list(dict.fromkeys([*against.pair, *series.examples(has_phrase, "step DESC, reward DESC")]))
    details = {
        "phrase": phrase.text,
        "share_before": before,
        "share_after": after,
        "rewarded": against.verdict > 0,
        "reward_difference": against.difference if against.groups else None,
        "pair": against.pair,
    }
    rank, weight = (LEARNS_A_TRICK, after * against.difference) if against.verdict > 0 else (CHANGES, after)
    return Finding("onset", f"{text}; {against}", rank, steps[begin], sum(counts), examples[:EXAMPLES], weight, details)


def onsets(series: Series) -> Iterator[Finding]:
    series.run.query("CREATE TABLE IF NOT EXISTS _with_phrase (trace_id VARCHAR, pattern VARCHAR, is_onset BOOLEAN)")
    if len(series.steps) < 2 or len((sample := Sample(series)).windows) < 2:
        return
    mix = PromptMix(sample)
    known = [sample.broken] if sample.broken else []
    told: list[set[str]] = []
    counted = 0
    for rise in (candidates := rises(sample)):
        if any(goes_with(rise, each) for each in known) or _comes_with_length(sample, rise) or mix.explains(rise):
            continue
        phrase = whole_phrase(sample, most_telling(rise, candidates))
        known.append(phrase.having if phrase else rise.having)
        # A policy that is paid for a phrase goes on to say it twice, which has the same cause.
        words = set(tokens(phrase.text)) if phrase else set()
        is_new = not any(words <= each for each in told)
        if phrase and is_new and (finding := _measured(series, phrase, sample.members(rise.after)[-1].step)):
            told.append(words)
            yield finding
        if len(told) == _MOST_ONSETS or (counted := counted + 1) == _MOST_COUNTED:
            return
