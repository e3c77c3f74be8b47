/** Rollouts side by side, with the place where each parts from the one that it is compared with. */
import { Badge, Button } from "@mantine/core";
import { useQueries } from "@tanstack/react-query";
import { type ReactNode, useMemo } from "react";
import { Link, useParams } from "react-router";
import { type Answer, question, rolloutPath, useAnswer, useRunId } from "../api/hooks";
import { report } from "../api/report";
import type { Related, Rollout, Row } from "../api/types";
import { Labels, Marks, Validation } from "../components/Badges";
import { Conversation, MessageView } from "../components/Conversation";
import { Heading } from "../components/Layout";
import { Empty, Show } from "../components/States";
import {
  capital,
  count,
  counted,
  finite,
  fullName,
  least,
  mean,
  most,
  number,
  plain,
  rolloutName,
  stepName,
} from "../format";
import { to, useQueryValues, useTitle } from "../links";
import { type Parting, parting, policyMessages } from "../messages";
import { rewardTint } from "../theme";

const AT_FIRST = 8;
type Wanted = { run: string; trace: string };

function useRollouts(wanted: Wanted[]): Answer<Rollout[]> {
  const results = useQueries({ queries: wanted.map(({ run, trace }) => question<Rollout>(rolloutPath(run, trace))) });
  const found = results.flatMap((result) => result.data ?? []);
  return {
    data: found.length === wanted.length ? found : undefined,
    error: results.find((result) => result.error)?.error ?? null,
    address: `${rolloutPath(wanted[0]?.run ?? "", wanted[0]?.trace ?? "")}?`,
    refetch: () => results.map((result) => result.refetch()),
  };
}

function partsFrom(place: Parting | null, length: number, other: string): string {
  if (!place) return `The same conversation as ${other}.`;
  if (place.message >= length) return `It ends where ${other} goes on, after message ${length}.`;
  return `It parts from ${other} in message ${place.message + 1}.`;
}

interface ColumnsProps {
  rollouts: Rollout[];
  runs: string[];
  name: (rollout: Rollout, at: number) => string;
  action?: (rollout: Rollout) => ReactNode;
  find?: string;
}

/** The others are compared with the first. */
function Columns({ rollouts, runs, name, action, find }: ColumnsProps) {
  const transcripts = useMemo(() => rollouts.map(policyMessages), [rollouts]);
  const [base = []] = transcripts;
  const places = transcripts.map((each) => parting(base, each));
  // The first is marked where the earliest of the others leaves it.
  const [earliest] = transcripts
    .flatMap((each) => parting(each, base) ?? [])
    .sort((a, b) => a.message - b.message || a.character - b.character);
  // A reply stays in the columns even if all share it, since its tools may have run differently.
  const firstReply = base.findIndex((message) => message.role === "assistant");
  const shared =
    rollouts.length < 2 ? 0 : Math.min(earliest?.message ?? base.length, firstReply < 0 ? base.length : firstReply);
  const first = name(rollouts[0] as Rollout, 0);
  return (
    <>
      {shared > 0 && (
        <details className="shared" open>
          <summary>The opening that all of these share ({counted(shared, "message")})</summary>
          <div className="thread">
            {base.slice(0, shared).map((message, at) => (
              <MessageView key={at} message={message} number={at + 1} find={find} />
            ))}
          </div>
        </details>
      )}
      {/* biome-ignore lint/a11y/noNoninteractiveTabindex: it scrolls sideways, which the arrow keys must reach */}
      <section className="columns" tabIndex={0} aria-label="Rollouts side by side">
        {rollouts.map((rollout, at) => (
          <div key={`${runs[at]} ${rollout.trace_id}`} className="column">
            <div className="card column-head">
              <div className="card-head">
                <Link to={to.rollout(runs[at] ?? "", rollout.trace_id, { find })}>{capital(name(rollout, at))}</Link>
                <span className="reward-figure" title="Reward">
                  {number(rollout.reward)}
                </span>
              </div>
              <div className="dim">
                {plain(
                  Object.entries({ ...rollout.reward_parts, ...rollout.annotations })
                    .map(([part, value]) => `${part}\u00a0${number(value)}`)
                    .join(" · "),
                )}
              </div>
              <div className="pills">
                {rollouts.length > 1 && !at && <Badge>compared with</Badge>}
                <Marks row={rollout.row} outcome={rollout.outcome} />
                <Labels labels={rollout.labels} />
                {rollout.shortened && <Badge color="gray">shortened for this report</Badge>}
              </div>
              {at > 0 && (
                <div className="parting">
                  {partsFrom(places[at] ?? null, transcripts[at]?.length ?? 0, first)} {action?.(rollout)}
                </div>
              )}
            </div>
            <Conversation rollout={rollout} skip={shared} parting={at ? places[at] : earliest} find={find} />
          </div>
        ))}
      </section>
    </>
  );
}

/** The scroll bar is at the foot of the columns, which may be far down. */
function scrollColumns(by: number) {
  const columns = document.querySelector(".columns");
  columns?.scrollBy({ left: by * 0.6 * columns.clientWidth, behavior: "smooth" });
}

function Members({ run, trace, group }: { run: string; trace: string; group: Related }) {
  const [query, change] = useQueryValues();
  const { rows, total } = group;
  const base = rows.find((row) => row.trace_id === query.get("base"))?.trace_id ?? trace;
  const rewards = rows.flatMap((row) => finite(row.reward) ?? []);
  const [low, high] = [least(rewards), most(rewards)];
  // Of a large group, the best and the worst are always among those shown at first.
  const telling = [high, low].flatMap((reward) => rows.find((row) => row.reward === reward) ?? []);
  const usual = [...new Set([base, ...[...telling, ...rows].map((row) => row.trace_id)])].slice(0, AT_FIRST);
  const chosen = query.has("show") ? query.getAll("show") : usual;
  const shown = [base, ...rows.map((row) => row.trace_id).filter((id) => id !== base && chosen.includes(id))];
  const toggle = (id: string) =>
    change({ show: shown.includes(id) ? shown.filter((each) => each !== id) : [...shown, id] }, true);
  const answer = useRollouts(shown.map((id) => ({ run, trace: id })));
  const first = rows[0] as Row;
  const title = `${stepName(first.step)}${first.sample === null ? "" : `, sample ${plain(first.sample)}`}`;
  useTitle(`Group: ${title}`, plain(run));
  const held =
    rows.length < total
      ? `${report ? "This report holds" : "These are"} ${count(rows.length)} of its ${count(total)} rollouts`
      : counted(total, "rollout");
  return (
    <>
      <Heading
        title={
          <>
            Group: {title} {first.validate && <Validation />}
          </>
        }
        about={
          <span className="evidence">
            <span>
              {held}
              {rewards.length > 0 && `, with a mean reward of ${number(mean(rewards))}`}.
              {rewards.length > 1 &&
                low === high &&
                rows.length === total &&
                " All got the same reward, so it teaches nothing."}
            </span>
            <Link to={to.prompt(run, trace)}>This prompt across training</Link>
          </span>
        }
      />
      <fieldset className="members" aria-label="The rollouts to show">
        {rows.map((row) => (
          <button
            key={row.trace_id}
            type="button"
            className="reward-chip"
            aria-pressed={shown.includes(row.trace_id)}
            disabled={row.trace_id === base}
            title={`Show or hide ${rolloutName(row)}`}
            style={{ background: rewardTint(finite(row.reward), low, high) }}
            onClick={() => toggle(row.trace_id)}
          >
            <span className="dim">#{row.rollout_n ?? "?"}:</span> <b>{number(row.reward)}</b>
          </button>
        ))}
        <span className="dim grow">{shown.length} shown</span>
        {shown.length > 2 && (
          <Button.Group>
            {(
              [
                [-1, "←", "left"],
                [1, "→", "right"],
              ] as const
            ).map(([by, arrow, side]) => (
              <Button key={side} variant="default" aria-label={`Scroll ${side}`} onClick={() => scrollColumns(by)}>
                {arrow}
              </Button>
            ))}
          </Button.Group>
        )}
      </fieldset>
      <Show answer={answer}>
        {(rollouts) => (
          <Columns
            rollouts={rollouts}
            runs={rollouts.map(() => run)}
            name={(rollout) => rolloutName({ ...rollout, sample: null })}
            action={(rollout) => (
              <button type="button" className="quiet" onClick={() => change({ base: rollout.trace_id, show: shown })}>
                Compare with this
              </button>
            )}
          />
        )}
      </Show>
    </>
  );
}

export function Group() {
  const run = useRunId();
  const { trace = "" } = useParams();
  const answer = useAnswer<Related>(`${rolloutPath(run, trace)}/group`);
  return <Show answer={answer}>{(group) => <Members run={run} trace={trace} group={group} />}</Show>;
}

/** Any rollouts side by side: a finding's pair, a prompt early and late, or one from each of two runs. */
export function Pair() {
  const [query] = useQueryValues();
  const runs = query.getAll("run");
  const wanted = query.getAll("trace").map((trace, at) => ({ run: runs[at] ?? "", trace }));
  const answer = useRollouts(wanted);
  const isOneRun = new Set(runs).size === 1;
  useTitle("Side by side");
  if (!wanted.length)
    return <Empty title="This address names no rollouts">Open a pair from a finding, a prompt or a comparison.</Empty>;
  const links = [...new Set(runs)].map((run) => (
    <Link key={run} to={to.overview(run)}>
      {plain(run)}
    </Link>
  ));
  return (
    <>
      <Heading title="Side by side" about={<span className="evidence">{links}</span>} />
      <Show answer={answer}>
        {(rollouts) => (
          <Columns
            rollouts={rollouts}
            runs={runs}
            find={query.get("find") ?? undefined}
            name={(rollout, at) =>
              `${isOneRun ? "" : `run ${plain(runs[at])}, `}${fullName(rollout).replace(/^./, (first) => first.toLowerCase())}`
            }
          />
        )}
      </Show>
    </>
  );
}
