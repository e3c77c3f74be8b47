/** A step's timeline: its phases, how many rollouts were running, and a row for each rollout. */
import { Button } from "@mantine/core";
import { useMemo } from "react";
import { Link, useNavigate, useParams } from "react-router";
import { POLL_MS, runPath, useAnswer, useOverview, useRunId } from "../api/hooks";
import { report } from "../api/report";
import type { Lane, Timeline } from "../api/types";
import { Outcome, Validation } from "../components/Badges";
import { Axis, Bar, BarLegend, ManyRows } from "../components/Bars";
import { Choice, type Option } from "../components/Choice";
import { Card, Heading, Stats } from "../components/Layout";
import { Show } from "../components/States";
import {
  capital,
  count,
  finite,
  grouped,
  hasFailed,
  isUnfinished,
  mean,
  most,
  number,
  plain,
  rolloutName,
  seconds,
  setName,
  stepName,
  took,
} from "../format";
import { ROW_KEYS, useKeys } from "../keys";
import { to, useQueryValues, useTitle } from "../links";

import { leftOut, scoresOf } from "../rewards";

const SLICES = 240;
const ORDERS: Option[] = [
  ["end", "last to end"],
  ["start", "first to begin"],
  ["sample", "sample"],
  ["reward", "lowest reward"],
];

const duration = (it: { start: number | null; end: number | null }) =>
  it.start === null || it.end === null ? null : it.end - it.start;

function sorted(lanes: Lane[], order: string | null): Lane[] {
  // One that never ended comes before the slowest.
  const slowness = (lane: Lane, time: number | null) =>
    isUnfinished(lane.outcome) ? -1e12 + (lane.start ?? 0) : -(time ?? 0);
  const key = (lane: Lane) => {
    if (order === "sample") return 0;
    if (order === "start") return lane.start ?? 0;
    return order === "reward"
      ? (finite(lane.reward) ?? 1e300)
      : slowness(lane, order === "end" ? lane.end : duration(lane));
  };
  return lanes.toSorted((a, b) => key(a) - key(b));
}

/** The axis's length. It leaves room after the last end for what never ended. */
function axisFor(spans: Pick<Lane, "start" | "end" | "outcome">[], { origin_s, as_of_s }: Timeline): number {
  const known = most(
    spans.map((each) => each.end ?? each.start ?? 0),
    0,
  );
  const now = origin_s !== null && spans.some((each) => each.outcome === "open") ? as_of_s - origin_s : 0;
  return Math.max(now, known * (spans.some((each) => isUnfinished(each.outcome)) ? 1.1 : 1)) || 1;
}

function Running({ lanes, whole }: { lanes: Lane[]; whole: number }) {
  const counts = useMemo(() => {
    const changes = lanes.flatMap(({ start, end, outcome }): [number, number][] =>
      start === null
        ? []
        : [
            [start, 1],
            [isUnfinished(outcome) ? 2 * whole : (end ?? start), -1],
          ],
    );
    changes.sort((a, b) => a[0] - b[0] || a[1] - b[1]);
    let [running, next] = [0, 0];
    // The most that ran at once within each slice.
    return Array.from({ length: SLICES }, (_, slice) => {
      let peak = running;
      for (let change = changes[next]; change && change[0] < (whole * (slice + 1)) / SLICES; change = changes[++next]) {
        running += change[1];
        peak = Math.max(peak, running);
      }
      return peak;
    });
  }, [lanes, whole]);
  const peak = most(counts, 1);
  const outline = counts.map((each, at) => `V${each ? Math.min(1 - each / peak, 0.96) : 1}H${at + 1}`).join("");
  return (
    <div className="lane running">
      <span>Rollouts running</span>
      <span className="figure dim">up to {count(peak)}</span>
      <span />
      <svg
        viewBox={`0 0 ${SLICES} 1`}
        preserveAspectRatio="none"
        role="img"
        aria-label="How many rollouts were running over time"
      >
        <path d={`M0 1${outline}V1z`} />
      </svg>
    </div>
  );
}

function LaneView({ run, lane, whole }: { run: string; lane: Lane; whole: number }) {
  const time = took(lane.outcome, duration(lane));
  return (
    <Link data-row className="lane" to={to.rollout(run, lane.trace_id)}>
      <span className="with-marks">
        <span className={lane.failed_spans ? "cut error" : "cut"}>{capital(rolloutName(lane))}</span>
        {lane.validate && <Validation set={lane.set} />}
        <Outcome outcome={lane.outcome} />
      </span>
      <span className="figure dim">{time}</span>
      <span className="figure">{number(lane.reward)}</span>
      <span className="track">
        {lane.start !== null && (
          <Bar start={lane.start} end={lane.end} whole={whole} kind="rollout" outcome={lane.outcome} title={time} />
        )}
        {lane.calls.map(
          ([kind, name, start, end, outcome], at) =>
            start !== null && (
              <Bar
                key={at}
                start={start}
                end={end}
                whole={whole}
                kind={kind}
                outcome={outcome}
                title={plain(`${name}: ${took(outcome, duration({ start, end }))}`)}
              />
            ),
        )}
      </span>
    </Link>
  );
}

function Lanes({ run, data }: { run: string; data: Timeline }) {
  const [query, change] = useQueryValues();
  const { rollouts, phases, origin_s: origin } = data;
  const order = query.get("order");
  const lanes = useMemo(() => sorted(rollouts, order), [rollouts, order]);
  // The rollouts have an axis of their own, since training on them may take far longer.
  const [whole, rolling] = [axisFor([...rollouts, ...phases], data), axisFor(rollouts, data)];
  const validation = rollouts.filter((lane) => lane.validate);
  const sets = [...new Set(rollouts.flatMap((lane) => lane.set ?? []))].sort();
  const rewards = [null, ...sets].flatMap((set): [string, string, string?][] => {
    const lanes = rollouts.filter((lane) => lane.set === set);
    const name = set === null ? "Mean reward" : `Mean reward in ${plain(setName(set, sets))}`;
    return lanes.length ? [[name, number(mean(scoresOf(lanes))), leftOut(scoresOf(lanes).length, lanes.length)]] : [];
  });
  const lasted = (phase: Timeline["phases"][number]) =>
    phase.outcome === "open" && origin !== null
      ? `${seconds(Math.max(data.as_of_s - origin - phase.start, 0))} so far`
      : took(phase.outcome, duration(phase));
  const times = rollouts
    .flatMap((lane) => (isUnfinished(lane.outcome) ? [] : (duration(lane) ?? [])))
    .sort((a, b) => a - b);
  const unfinished = rollouts.filter((lane) => isUnfinished(lane.outcome)).length;
  const head = (name: string, figure: string, length: number) => (
    <div className="lane head">
      <span>{name}</span>
      <span className="figure">Time</span>
      <span className="figure">{figure}</span>
      {origin !== null && <Axis whole={length} />}
    </div>
  );
  return (
    <>
      <Stats
        items={[
          [
            "Rollouts",
            count(rollouts.length),
            validation.length ? `${count(validation.length)} of them in validation` : undefined,
          ],
          ...rewards,
          [
            "Median rollout",
            seconds(times.length ? mean(times.slice((times.length - 1) >> 1, (times.length >> 1) + 1)) : null),
          ],
          [
            unfinished ? "Slowest that ended" : "Slowest rollout",
            seconds(times.at(-1)),
            unfinished ? `${count(unfinished)} did not end` : undefined,
          ],
          ["With a failed span", count(rollouts.filter((lane) => lane.failed_spans).length)],
        ]}
      />
      {origin !== null && (
        <Card title="The whole step">
          <div className="lanes">
            {head("Phase", "", whole)}
            {[...grouped(phases, (phase) => `${phase.depth} ${phase.name}`)].map(([key, same]) => (
              <div key={key} className="lane">
                <span className="cut" style={{ paddingLeft: Math.min(same[0]?.depth ?? 0, 10) * 12 }}>
                  {plain(same[0]?.name)}
                </span>
                <span className="figure dim">
                  {same.length > 1 ? `${same.length} times` : same[0] && lasted(same[0])}
                </span>
                <span />
                <span className="track">
                  {same.map((phase, at) => (
                    <Bar key={at} {...phase} whole={whole} title={lasted(phase)} />
                  ))}
                </span>
              </div>
            ))}
            {rollouts.length > 0 && <Running lanes={rollouts} whole={whole} />}
          </div>
          {phases.map(
            (phase, at) =>
              hasFailed(phase.outcome) && (
                <p key={at} className="error wrap">
                  {plain(
                    `The ${phase.kind} ${phase.kind === "step" ? "" : `${phase.name} `}${phase.outcome === "error" ? "failed" : `was ${phase.outcome}`}`,
                  )}
                  {phase.error && `: ${plain(phase.error)}`}
                </p>
              ),
          )}
        </Card>
      )}
      <Card
        title="Rollouts"
        aside={
          <>
            <BarLegend />
            <Choice
              inline
              label="Order"
              value={order}
              none="slowest"
              options={ORDERS}
              onChange={(value) => change({ order: value })}
            />
          </>
        }
      >
        {origin === null && <p className="dim">These rollouts were imported without times.</p>}
        {rollouts.some((lane) => lane.batch_timed) && (
          <p className="dim">Generation was batched, so a rollout's time is its batch's.</p>
        )}
        {rollouts.some((lane) => lane.calls.length < lane.call_count) && (
          <p className="dim">There are too many calls to draw here. A rollout's own page has all of its calls.</p>
        )}
        <div className="lanes">
          {head("Rollout", "Reward", rolling)}
          <ManyRows
            count={lanes.length}
            row={(at) => <LaneView run={run} lane={lanes[at] as Lane} whole={rolling} />}
          />
        </div>
      </Card>
    </>
  );
}

export function Step() {
  const run = useRunId();
  const { step: typed = "" } = useParams();
  const [query] = useQueryValues();
  const navigate = useNavigate();
  const series = query.get("series") ?? undefined;
  const step = typed === "none" ? null : Number(typed);
  const answer = useAnswer<Timeline>(
    `${runPath(run)}/steps/${encodeURIComponent(typed)}`,
    series === undefined ? {} : { series },
    (data) =>
      data && [...data.rollouts, ...data.phases].some((each) => each.outcome === "open") ? 5 * POLL_MS : false,
  );
  const figures = useOverview(run).data?.times;
  const others = (report?.timelines ?? figures ?? [])
    .flatMap((each) => (each.step !== null && (series === undefined || each.series === series) ? [each.step] : []))
    .sort((a, b) => a - b);
  const [previous, next] =
    step === null ? [] : [others.findLast((each) => each < step), others.find((each) => each > step)];
  const go = (other?: number) =>
    other !== undefined && navigate({ pathname: to.step(run, other), search: String(query) });
  useKeys({ ...ROW_KEYS, "[": () => go(previous), "]": () => go(next) });
  useTitle(stepName(step), plain(run));
  return (
    <>
      <Heading
        title={Number.isNaN(step) ? "Step" : step === null ? "Rollouts with no step" : stepName(step)}
        about={
          <span className="evidence">
            {series && <span>{plain(series)}</span>}
            <Link to={to.list(run, { step: typed, series })}>List and filter its rollouts</Link>
          </span>
        }
      >
        <Button.Group>
          <Button variant="default" title="Key: [" disabled={previous === undefined} onClick={() => go(previous)}>
            Previous step
          </Button>
          <Button variant="default" title="Key: ]" disabled={next === undefined} onClick={() => go(next)}>
            Next step
          </Button>
        </Button.Group>
      </Heading>
      <Show answer={answer}>{(data) => <Lanes run={run} data={data} />}</Show>
    </>
  );
}
