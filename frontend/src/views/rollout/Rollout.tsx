/** One rollout, or any other trace. */
import { Alert, Button, Tabs } from "@mantine/core";
import { useEffect } from "react";
import { Link, useNavigate, useNavigationType, useParams } from "react-router";
import { rolloutPath, useAnswer, useChoices, useList, useRollout, useRunId } from "../../api/hooks";
import { PAGE_SIZE } from "../../api/reportList";
import type { Rollout as Data, Related } from "../../api/types";
import { Marks, Validation } from "../../components/Badges";
import { Conversation } from "../../components/Conversation";
import { Heading } from "../../components/Layout";
import { Show } from "../../components/States";
import { count, counted, fullName, plain, rolloutName, stepName } from "../../format";
import { useKeys } from "../../keys";
import { to, useQueryValues, useTitle, withValues } from "../../links";
import { Facts } from "./Facts";
import { LabelEditor } from "./LabelEditor";
import { Spans } from "./Spans";
import { Tokens } from "./Tokens";

/** Its neighbours in the list that led here, or else in its group. */
function Neighbours({ run, trace, hasGroup }: { run: string; trace: string; hasGroup: boolean }) {
  const [query] = useQueryValues();
  const navigate = useNavigate();
  const listed = query.has("list") ? new URLSearchParams(query.get("list") ?? "") : null;
  const page = useList(run, listed).data;
  const group = useAnswer<Related>(hasGroup && !listed ? `${rolloutPath(run, trace)}/group` : null).data;
  const rows = (listed ? page : group)?.rows ?? [];
  const at = rows.findIndex((row) => row.trace_id === trace);
  const address = (by: 1 | -1) => {
    const beyond = listed && page && (by > 0 ? page.after : page.before);
    const next = at < 0 ? null : (rows[at + by]?.trace_id ?? beyond);
    const list =
      listed && page && !rows[at + by]
        ? `?${withValues(listed, { page: String(page.first / PAGE_SIZE + 1 + by) })}`
        : query.get("list");
    const find = listed?.has("regex") ? rows[at + by]?.hit?.match : query.get("find");
    return next ? to.rollout(run, next, { list, find, tab: query.get("tab") }) : null;
  };
  const [previous, next, up] = [address(-1), address(1), `${to.list(run)}${listed ? `?${listed}` : ""}`];
  useKeys({ j: () => next && navigate(next), k: () => previous && navigate(previous), u: () => navigate(up) });
  if (at < 0) return null;
  return (
    <>
      <Link className="dim" to={listed ? up : to.group(run, trace)}>
        {listed && page
          ? `${count(page.first + at + 1)} of ${count(page.total)} in the list`
          : `${at + 1} of ${rows.length} in its group`}
      </Link>
      <Button.Group>
        <Button variant="default" title="Key: k" disabled={!previous} onClick={() => previous && navigate(previous)}>
          Previous
        </Button>
        <Button variant="default" title="Key: j" disabled={!next} onClick={() => next && navigate(next)}>
          Next
        </Button>
      </Button.Group>
    </>
  );
}

function Shortened({ missing }: { missing: NonNullable<Data["shortened"]> }) {
  const gone = (
    [
      [missing.threads, "thread"],
      [missing.other_calls, "tool call"],
      [missing.spans, "span"],
    ] as const
  ).filter(([number]) => number > 0);
  return (
    <Alert color="gray" mb="sm">
      This rollout is too large for a report, so it is shortened where that is marked.
      {gone.length > 0 &&
        ` Also left out from its end: ${gone.map(([number, noun]) => counted(number, noun)).join(", ")}.`}{" "}
      <code>otel-rollout view</code> shows all of it.
    </Alert>
  );
}

function Page({ run, rollout }: { run: string; rollout: Data }) {
  const [query, change] = useQueryValues();
  const { row, trace_id: trace } = rollout;
  const hasSeries = (useChoices(run).data?.series.length ?? 0) > 1;
  const usual = rollout.is_rollout || rollout.threads.length ? "conversation" : "spans";
  const tab = ["conversation", "tokens", "spans"].find((each) => each === query.get("tab")) ?? usual;
  const show = (name: string | null) => change({ tab: name === usual ? null : name });
  const find = query.get("find") ?? undefined;
  const arrival = useNavigationType();
  useKeys({ c: () => show("conversation"), t: () => show("tokens"), s: () => show("spans") });
  // biome-ignore lint/correctness/useExhaustiveDependencies: only on arriving. Back returns to where the reader was.
  useEffect(() => {
    const first = find && (arrival !== "POP" || !scrollY) ? document.querySelector("mark.found") : null;
    if (first && first.getBoundingClientRect().bottom > innerHeight) first.scrollIntoView({ block: "center" });
  }, []);
  const title = rollout.is_rollout ? fullName({ ...rollout, validate: false }) : plain(rollout.name);
  useTitle(rollout.is_rollout ? `${stepName(rollout.step)}, ${rolloutName(rollout)}` : title, plain(run));
  return (
    <>
      <Heading
        title={
          <>
            {title} {rollout.validate && <Validation />} <Marks row={row} outcome={rollout.outcome} />
          </>
        }
        about={
          row ? (
            <span className="evidence">
              <Link to={to.group(run, trace)}>Its group, side by side</Link>
              <Link to={to.prompt(run, trace)}>This prompt across training</Link>
              <Link to={to.step(run, row.step, hasSeries ? row.series : undefined)}>Its step's timeline</Link>
            </span>
          ) : rollout.is_rollout ? (
            "It has only just begun. Its group and figures follow in a moment."
          ) : (
            "This trace is not a rollout."
          )
        }
      >
        <Neighbours run={run} trace={trace} hasGroup={row !== null} />
      </Heading>
      {rollout.shortened && <Shortened missing={rollout.shortened} />}
      <div className="rollout-page">
        <Tabs value={tab} onChange={show} keepMounted={false}>
          <Tabs.List mb="sm">
            <Tabs.Tab value="conversation">Conversation</Tabs.Tab>
            <Tabs.Tab value="tokens">Tokens</Tabs.Tab>
            <Tabs.Tab value="spans">Spans ({count(rollout.spans.length)})</Tabs.Tab>
          </Tabs.List>
          <Tabs.Panel value="conversation">
            <Conversation rollout={rollout} find={find} />
          </Tabs.Panel>
          <Tabs.Panel value="tokens">
            <Tokens run={run} rollout={rollout} />
          </Tabs.Panel>
          <Tabs.Panel value="spans">
            <Spans run={run} rollout={rollout} />
          </Tabs.Panel>
        </Tabs>
        <aside>
          <Facts run={run} rollout={rollout}>
            {rollout.is_rollout && <LabelEditor run={run} rollout={rollout} />}
          </Facts>
        </aside>
      </div>
    </>
  );
}

export function Rollout() {
  const run = useRunId();
  const { trace = "" } = useParams();
  return <Show answer={useRollout(run, trace)}>{(rollout) => <Page key={trace} run={run} rollout={rollout} />}</Show>;
}
