/** A rollout's reward, figures, fields and links. */
import type { ReactNode } from "react";
import { Link } from "react-router";
import type { Rollout } from "../../api/types";
import { Card } from "../../components/Layout";
import { number, own, plain, seconds, took } from "../../format";
import { to } from "../../links";

const BACKENDS = { mlflow: "MLflow", weave: "Weave", jaeger: "Jaeger" };
const LINKED_VALUE = 200;

export function Pairs({ items }: { items: [name: string, value: ReactNode][] }) {
  return (
    <dl className="pairs">
      {items.map(
        ([name, value], at) =>
          value != null && (
            <div key={at}>
              <dt>{plain(name)}</dt>
              <dd>{value}</dd>
            </div>
          ),
      )}
    </dl>
  );
}

export function Facts({ run, rollout, children }: { run: string; rollout: Rollout; children: ReactNode }) {
  const { row, reward, outcome } = rollout;
  const exact = (value: number | string | null) => <span title={plain(String(value))}>{number(value, 6)}</span>;
  // The row's figures are older than a rollout that has ended since.
  const figures = row?.outcome === outcome && outcome !== "open" ? row : null;
  const failures = rollout.spans.filter(
    (span, at) =>
      span.error &&
      !rollout.spans.slice(at + 1).some((later) => later.depth > span.depth && later.error === span.error),
  );
  const fields = Object.entries(rollout.fields);
  return (
    <>
      {rollout.is_rollout && (
        <Card
          title="Reward"
          aside={
            <span className="reward-figure">{reward === null ? <span className="dim">none</span> : exact(reward)}</span>
          }
        >
          <Pairs
            items={[...Object.entries(rollout.reward_parts), ...Object.entries(rollout.annotations)].map(
              ([name, value]) => [name, exact(value)],
            )}
          />
        </Card>
      )}
      {failures.length > 0 && (
        <Card title={failures.length > 3 ? `The first of ${failures.length} failures` : "Failures"}>
          {failures.slice(0, 3).map((span) => (
            <div key={span.span_id} className="failure">
              <Link to={to.rollout(run, rollout.trace_id, { tab: "spans", span: span.span_id })}>
                {plain(span.name)}
              </Link>
              <div className="error mono">{plain(span.error)}</div>
            </div>
          ))}
        </Card>
      )}
      {children}
      <Card title="Details">
        <Pairs
          items={[
            [
              rollout.batch_timed ? "Its batch's time" : "Time",
              rollout.start_s === null
                ? null
                : outcome === "open"
                  ? `${seconds(Math.max(rollout.as_of_s - rollout.start_s, 0))} so far`
                  : took(outcome, rollout.duration_s),
            ],
            ["In the model", figures?.llm_s && !rollout.batch_timed ? seconds(figures.llm_s) : null],
            ["In tools", figures?.tool_s ? seconds(figures.tool_s) : null],
            ["Turns", figures?.turns],
            ["Tokens in", figures?.input_tokens],
            ["Tokens out", figures?.output_tokens],
            ["Steps behind", figures?.staleness || null],
            ["Attempt", row && (row.attempt > 1 || row.superseded) ? row.attempt : null],
            ["Experiment", plain(row?.series) || null],
            ["Began", rollout.start_s === null ? null : new Date(rollout.start_s * 1000).toLocaleString()],
            ["Trace", <code key="id">{rollout.trace_id}</code>],
          ]}
        />
        <div className="evidence">
          {Object.entries(rollout.links).map(([name, address]) => (
            <a key={name} href={address} target="_blank" rel="noreferrer">
              Open in {own(BACKENDS, name) ?? plain(name)} ↗
            </a>
          ))}
        </div>
      </Card>
      {fields.length > 0 && (
        <Card title="Fields">
          <Pairs
            items={fields.map(([name, value]) => {
              const stored = row && own(row.fields, name);
              return [
                name,
                stored && stored.length <= LINKED_VALUE ? (
                  <Link
                    key={name}
                    title="List the rollouts that have this value"
                    to={to.list(run, { field: `${name}=${stored}` })}
                  >
                    {plain(value)}
                  </Link>
                ) : (
                  plain(value)
                ),
              ];
            })}
          />
        </Card>
      )}
    </>
  );
}
