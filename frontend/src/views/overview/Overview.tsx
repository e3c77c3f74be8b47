import { Alert } from "@mantine/core";
import { useMemo } from "react";
import { Link, useNavigate } from "react-router";
import { useChoices, useOverview, useRun, useRunId } from "../../api/hooks";
import { report } from "../../api/report";
import type { Report, StepFigures, StepTime } from "../../api/types";
import { Age } from "../../components/Age";
import { Choice, seriesOptions } from "../../components/Choice";
import { Heading, Stats } from "../../components/Layout";
import { Empty, Show } from "../../components/States";
import { bytes, clock, count, counted, NONE, number, percent, plain, stepName } from "../../format";
import { to, useQueryValues, useTitle } from "../../links";
import { leftOut } from "../../rewards";
import { Findings } from "../findings/Findings";
import { Alerts, useAlerts } from "./Alerts";
import { Exporters } from "./Exporters";
import { Metrics } from "./Metrics";
import { Rewards } from "./Rewards";
import { Steps } from "./Steps";
import { Times, UnfinishedSteps } from "./Times";

function LeftOut({ data }: { data: Report }) {
  const { left_out: out, overview, choices } = data;
  const held = Object.values(data.rollouts).filter(({ row }) => row && !row.superseded).length;
  const steps = [...new Set(data.detailed_steps.map(([, step]) => step))].sort((a, b) => (a ?? -1) - (b ?? -1));
  const named = out.named
    ? `all but ${count(out.named)} of those that a finding names`
    : "every one that a finding names";
  const lacking = (all: number, kept: object, noun: string) =>
    all > Object.keys(kept).length && `It leaves out ${counted(all - Object.keys(kept).length, noun)}.`;
  const withTokens = Object.values(data.rollouts).filter((each) => each.has_tokens).length;
  const sentences = [
    held === overview.rollouts
      ? `It holds all ${counted(held, "rollout")}.`
      : `It holds ${count(held)} of ${counted(overview.rollouts, "rollout")}: ${named}, and all or some of those in ${steps.length === 1 ? "step" : "steps"} ${steps.map((step) => step ?? "(none)").join(", ")}. The figures on this page count every rollout.`,
    out.steps > 0 && `The charts and the table of steps leave out ${counted(out.steps, "step")}, evenly spaced.`,
    out.shortened > 0 && `It shortens ${counted(out.shortened, "very large rollout")}, and marks each cut.`,
    lacking(choices.metrics.length, data.metrics, "metric"),
    lacking(withTokens, data.tokens, "token view"),
  ];
  return (
    <Alert color="gray" mb="md" title={`This report was made on ${clock(overview.as_of_s)}`}>
      {sentences.filter(Boolean).join(" ")} For the spans' own inputs and outputs, SQL and labels, run{" "}
      <code>otel-rollout view</code>.
    </Alert>
  );
}

function Headline({
  run,
  steps,
  times,
  series,
}: {
  run: string;
  steps: StepFigures[];
  times: StepTime[];
  series?: string;
}) {
  const total = (of: (step: StepFigures) => number | undefined, rows = steps) =>
    rows.reduce((sum, step) => sum + (of(step) ?? 0), 0);
  const [training, validation] = [steps.filter((step) => !step.validate), steps.filter((step) => step.validate)];
  const latest = (rows: StepFigures[]) =>
    rows.findLast((step) => step.reward_mean !== null && step.step !== null) ?? rows.at(-1);
  const [last, checked] = [latest(training), latest(validation)];
  const hasSets = new Set(validation.map((step) => step.set)).size > 1;
  const [all, failed, groups] = [
    total((step) => step.rollouts),
    total((step) => step.with_failures),
    total((step) => step.groups, training),
  ];
  const told = (step: StepFigures | undefined, of = "") =>
    step
      ? [
          `mean${of}`,
          stepName(step.step).toLowerCase(),
          times.some((time) => time.step === step.step && time.unfinished) && "which has not ended",
          leftOut(step.scored, step.rollouts),
        ]
          .filter(Boolean)
          .join(", ")
      : "none was recorded";
  // Sums over some of the steps would pass for the run's.
  const part = report?.left_out.steps ? " in the steps shown" : "";
  return (
    <Stats
      items={[
        [
          `Rollouts${part}`,
          <Link key="all" to={to.list(run, { series })}>
            {count(all)}
          </Link>,
          `in ${counted(new Set(steps.flatMap((step) => step.step ?? [])).size, "step")}`,
        ],
        ["Training reward", number(last?.reward_mean), told(last)],
        ["Validation reward", number(checked?.reward_mean), told(checked, hasSets ? ` of ${plain(checked?.set)}` : "")],
        [
          `With a failed span${part}`,
          <Link key="failed" to={to.list(run, { series, outcome: "failed_span" })}>
            {count(failed)}
          </Link>,
          `${percent(failed, all)} of rollouts`,
        ],
        [
          `Flat groups${part}`,
          groups
            ? percent(
                total((step) => step.zero_variance_groups, training),
                groups,
              )
            : NONE,
          "had one reward, or one reply",
        ],
      ]}
    />
  );
}

export function Overview() {
  const run = useRunId();
  const [query, change] = useQueryValues();
  const navigate = useNavigate();
  const about = useRun(run).data;
  const answer = useOverview(run);
  const choices = useChoices(run).data;
  const names = choices?.series ?? [];
  const series = query.get("series") ?? answer.data?.steps[0]?.series ?? names[0] ?? "";
  // Links name the series only where there is a choice.
  const named = names.length > 1 ? series : undefined;
  const steps = useMemo(() => answer.data?.steps.filter((step) => step.series === series) ?? [], [answer.data, series]);
  const times = useMemo(() => answer.data?.times.filter((time) => time.series === series) ?? [], [answer.data, series]);
  const [alerts, marks] = useAlerts(run, named);
  const openStep = (step: number) => navigate(to.step(run, step, named));
  useTitle(plain(run));
  const facts = about && [
    about.project,
    `started ${about.started}`,
    counted(about.spans ?? 0, "span"),
    bytes(about.size_bytes),
  ];
  return (
    <>
      <Heading
        title={plain(run)}
        about={
          <>
            {plain(facts?.filter(Boolean).join(" · "))}
            {answer.data && <Age run={run} of={answer.data} />}
          </>
        }
      >
        {named !== undefined && (
          <Choice
            inline
            label="Experiment or trial"
            value={series}
            options={seriesOptions(names)}
            onChange={(value) => change({ series: value })}
          />
        )}
      </Heading>
      {report && <LeftOut data={report} />}
      <Show answer={answer}>
        {(data) => (
          <>
            <UnfinishedSteps run={run} times={times} series={named} />
            {(steps.length > 0 || data.findings.length > 0) && (
              <Findings run={run} all={data.findings} series={named} />
            )}
            {steps.length ? (
              <>
                <Headline times={times} run={run} steps={steps} series={named} />
                <Rewards
                  alerts={<Alerts run={run} alerts={alerts} findings={data.findings} />}
                  run={run}
                  steps={steps}
                  series={series}
                  fields={choices?.fields ?? []}
                  marks={marks}
                  onStep={openStep}
                />
              </>
            ) : (
              <Empty title="There are no rollouts yet">
                They appear here by themselves. If none come, <code>otel-rollout doctor</code> checks the set-up.
              </Empty>
            )}
            {times.length > 0 && <Times run={run} times={times} marks={marks} onStep={openStep} />}
            <Metrics run={run} names={choices?.metrics ?? []} series={series} marks={marks} />
            {times.length > 0 && <Steps run={run} steps={steps} times={times} series={named} />}
            <Exporters run={run} />
          </>
        )}
      </Show>
    </>
  );
}
