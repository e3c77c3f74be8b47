/** Where each step's time went, and the table of steps. */
import { Pagination, Table } from "@mantine/core";
import { useMemo } from "react";
import { Link } from "react-router";
import type { StepFigures } from "../../api/types";
import { Validation } from "../../components/Badges";
import { Chart, type Line } from "../../components/Chart";
import { Card, FigureHeads, followRow } from "../../components/Layout";
import { count, NONE, number, own, plain, seconds, stepName } from "../../format";
import { to, useQueryValues } from "../../links";
import { colour, GREY } from "../../theme";

const MOST_PHASES = 7;
const STEPS_A_PAGE = 10;

function timeLines(steps: StepFigures[]): Line[] {
  const rows = steps.filter((step) => !step.validate && step.step !== null);
  const totals = new Map<string, number>();
  for (const [name, time] of rows.flatMap((step) => Object.entries(step.phases ?? {}))) {
    totals.set(name, (totals.get(name) ?? 0) + time);
  }
  const names = [...totals].sort((a, b) => b[1] - a[1]).map(([name]) => name);
  const line = (name: string, hue: string, of: (step: StepFigures) => number | null | undefined): Line => ({
    name,
    colour: hue,
    points: rows.map((step) => [step.step ?? 0, of(step) ?? null]),
  });
  const inPhases = (some: string[]) => (step: StepFigures) =>
    some.reduce((sum, name) => sum + (own(step.phases ?? {}, name) ?? 0), 0) || null;
  const hasPhases = (step: StepFigures) => Object.keys(step.phases ?? {}).length > 0;
  return [
    ...names.slice(0, MOST_PHASES).map((name, at) => line(name, colour(at), inPhases([name]))),
    line("other phases", colour(MOST_PHASES), inPhases(names.slice(MOST_PHASES))),
    line("outside any phase", GREY, (step) => step.outside_phases_s),
    line("whole step, with no phases", names.length ? `${GREY}80` : colour(0), (step) =>
      hasPhases(step) ? null : step.duration_s,
    ),
  ].filter(({ points }) => points.some(([, time]) => time !== null));
}

export function Times({ steps, onStep }: { steps: StepFigures[]; onStep: (step: number) => void }) {
  const lines = useMemo(() => timeLines(steps), [steps]);
  const overlaps = steps.some(
    (step) =>
      Object.values(step.phases ?? {}).reduce((sum, time) => sum + time, 0) >
      1.05 * (step.duration_s ?? Number.POSITIVE_INFINITY),
  );
  return (
    <Card
      title="Time by step and phase"
      aside={lines.length > 0 && <span className="dim">Click a step for its timeline, or drag to zoom.</span>}
    >
      {lines.length ? (
        <Chart
          label="Time by step and phase"
          lines={lines}
          stacked
          format={(time) => (time ? seconds(time) : "0")}
          onStep={onStep}
        />
      ) : (
        <p className="dim">
          No step was timed. Imported files often have no times. In your own loop, use <code>training_step</code> and{" "}
          <code>phase</code>.
        </p>
      )}
      {overlaps && <p className="dim">Some phases ran at the same time, so a bar can be taller than its step took.</p>}
    </Card>
  );
}

export function Steps({ run, steps, series }: { run: string; steps: StepFigures[]; series?: string }) {
  const [query, change] = useQueryValues();
  const rows = useMemo(() => steps.toSorted((a, b) => (b.step ?? -1) - (a.step ?? -1)), [steps]);
  const pages = Math.ceil(rows.length / STEPS_A_PAGE);
  const page = Math.min(Number(query.get("steps")) || 1, pages);
  const hasSets = new Set(steps.map((step) => step.set)).size > 2;
  return (
    <Card
      title="Steps"
      aside={
        <Pagination
          size="sm"
          hideWithOnePage
          withControls={false}
          total={pages}
          value={page}
          onChange={(next) => change({ steps: String(next) }, true)}
        />
      }
    >
      <Table className="rows">
        <thead>
          <tr>
            <th>Step</th>
            <FigureHeads
              names={["Rollouts", "Mean reward", "Std", "With failures", "Flat groups", "Tokens out", "Time"]}
            />
          </tr>
        </thead>
        <tbody>
          {rows.slice((page - 1) * STEPS_A_PAGE, page * STEPS_A_PAGE).map((step) => (
            <tr key={`${step.step} ${step.set}`} onClick={followRow}>
              <td>
                <Link data-row to={to.step(run, step.step, series)}>
                  {stepName(step.step)}
                </Link>{" "}
                {step.validate && <Validation />} {hasSets && plain(step.set)}
              </td>
              <td className="figure">
                <Link
                  to={to.list(run, {
                    series,
                    step: String(step.step ?? "none"),
                    set: step.validate ? "validation" : "training",
                  })}
                >
                  {count(step.rollouts)}
                </Link>
              </td>
              <td className="figure">{number(step.reward_mean)}</td>
              <td className="figure">{number(step.reward_std)}</td>
              <td className="figure">{count(step.with_failures)}</td>
              <td className="figure">{step.validate ? NONE : `${step.zero_variance_groups} of ${step.groups}`}</td>
              <td className="figure">{step.output_tokens == null ? NONE : count(step.output_tokens)}</td>
              <td className="figure">{seconds(step.duration_s)}</td>
            </tr>
          ))}
        </tbody>
      </Table>
    </Card>
  );
}
