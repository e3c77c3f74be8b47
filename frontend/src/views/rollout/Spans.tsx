/** A trace's spans on a timeline. Each opens to its own input, output and attributes. */
import { Badge, Drawer } from "@mantine/core";
import { rolloutPath, useAnswer } from "../../api/hooks";
import type { Rollout, Span, SpanDetails } from "../../api/types";
import { Outcome } from "../../components/Badges";
import { Axis, Bar, BarLegend, ManyRows } from "../../components/Bars";
import { Prose } from "../../components/Prose";
import { Show } from "../../components/States";
import { isUnfinished, most, plain, took } from "../../format";
import { useQueryValues } from "../../links";
import { Pairs } from "./Facts";

function Details({ path, span }: { path: string; span: Span }) {
  return (
    <>
      {span.error && (
        <div className="error">
          <Prose text={span.error} mono />
        </div>
      )}
      <Show answer={useAnswer<SpanDetails>(`${path}/spans/${span.span_id}`)}>
        {({ input, output, attributes }) => (
          <>
            {Object.entries({ Input: input, Output: output }).map(([name, text]) => (
              <details key={name} open={text === null || text.length < 20_000} className="payload">
                <summary>{name}</summary>
                {text === null ? <p className="dim">None was recorded.</p> : <Prose text={text} mono />}
              </details>
            ))}
            <details open className="payload">
              <summary>Attributes</summary>
              <Pairs items={Object.entries(attributes).map(([name, value]) => [name, plain(value)])} />
            </details>
          </>
        )}
      </Show>
    </>
  );
}

export function Spans({ run, rollout }: { run: string; rollout: Rollout }) {
  const [query, change] = useQueryValues();
  const { spans, start_s: began } = rollout;
  const chosen = spans.find((span) => span.span_id === query.get("span"));
  const known = most(
    spans.map((span) => span.start + (span.duration_s ?? 0)),
    0,
  );
  const now = began !== null && spans.some((span) => span.outcome === "open") ? rollout.as_of_s - began : 0;
  const whole = Math.max(now, known * (spans.some((span) => isUnfinished(span.outcome)) ? 1.1 : 1));
  const row = (at: number) => {
    const span = spans[at] as Span;
    const tokens =
      span.output_tokens === null ? "" : `, ${span.input_tokens ?? "?"} tokens in and ${span.output_tokens} out`;
    const title = plain(`${span.name}: ${took(span.outcome, span.duration_s)}${tokens}`);
    return (
      <button type="button" className="lane" title={title} onClick={() => change({ span: span.span_id })}>
        <span className="with-marks" style={{ paddingLeft: Math.min(span.depth, 10) * 12 }}>
          <span className="cut">{plain(span.name)}</span>
          <Outcome outcome={span.outcome} />
          {span.drift !== null && <Badge color="orange">drift</Badge>}
          {span.hit_length_limit && <Badge color="orange">truncated</Badge>}
        </span>
        <span className="figure dim">{took(span.outcome, span.duration_s)}</span>
        <span className="track">
          {began !== null && (
            <Bar
              start={span.start}
              end={span.duration_s === null ? null : span.start + span.duration_s}
              whole={whole}
              kind={span.kind}
              outcome={span.outcome}
              title={title}
            />
          )}
        </span>
      </button>
    );
  };
  return (
    <div className="card lanes spans">
      {began === null && <p className="dim">This rollout was imported without times.</p>}
      {rollout.batch_timed && <p className="dim">Generation was batched, so these times are the batch's.</p>}
      <div className="lane head">
        <span>Span</span>
        <span className="figure">Time</span>
        {began !== null && <Axis whole={whole} />}
      </div>
      <ManyRows count={spans.length} row={row} />
      <BarLegend />
      <Drawer
        opened={chosen !== undefined}
        onClose={() => change({ span: null })}
        position="right"
        size="xl"
        lockScroll={false}
        closeButtonProps={{ "aria-label": "Close" }}
        title={
          chosen && plain(`${chosen.name} (${chosen.kind ?? "other"}), ${took(chosen.outcome, chosen.duration_s)}`)
        }
      >
        {chosen && <Details path={rolloutPath(run, rollout.trace_id)} span={chosen} />}
      </Drawer>
    </div>
  );
}
