/** One finding with all its evidence. */
import { Button, Table } from "@mantine/core";
import { Link } from "react-router";
import { useChoices, useOverview, useRunId } from "../../api/hooks";
import type { Finding } from "../../api/types";
import { Failures, Marks, Severity } from "../../components/Badges";
import { Columns, useRollouts } from "../../components/Columns";
import { Card, followRow, Heading } from "../../components/Layout";
import { Empty, Sentence, Show } from "../../components/States";
import { capital, fullName, number, own, plain } from "../../format";
import { ROW_KEYS, useKeys } from "../../keys";
import { to, useQueryValues, useTitle } from "../../links";
import { patternOf } from "../../text";
import { Curves, useCurves } from "./Curves";
import { leadsOf, marked } from "./evidence";

const VIEWS = { flat_groups: to.group, mixed_group: to.group, never_solved: to.prompt, always_solved: to.prompt };

function Examples({ run, finding }: { run: string; finding: Finding }) {
  const view = own(VIEWS, finding.check) ?? to.rollout;
  return (
    <Card title="Examples">
      <Table className="rows">
        <thead>
          <tr>
            <th>Prompt</th>
            <th>Rollout</th>
            <th className="figure">Reward</th>
            <th aria-label="Its group" />
          </tr>
        </thead>
        <tbody>
          {finding.examples.map((row) => (
            <tr key={row.trace_id} onClick={followRow}>
              <td className="wrap">
                <Link data-row to={view(run, row.trace_id, marked(finding))}>
                  {plain(row.prompt) || fullName(row)}
                </Link>{" "}
                <Marks row={row} />
                <Failures row={row} />
              </td>
              <td className="dim wrap">
                {fullName(row.prompt ? { ...row, sample: null } : row)}
                {row.trace_id === finding.pair[1] && ", a sibling without it"}
              </td>
              <td className="figure strong">{number(row.reward)}</td>
              <td className="figure">
                <Link to={to.group(run, row.trace_id, marked(finding))}>Its group</Link>
              </td>
            </tr>
          ))}
        </tbody>
      </Table>
    </Card>
  );
}

function WithAndWithout({ run, finding }: { run: string; finding: Finding }) {
  const answer = useRollouts(finding.pair.map((trace) => ({ run, trace })));
  return (
    <Show answer={answer}>
      {(rollouts) => (
        <Columns
          rollouts={rollouts}
          runs={[run, run]}
          name={(_, at) => (at ? "a sibling without it" : "a rollout with it")}
          find={{ pattern: patternOf(finding.phrases), speaker: "model", values: marked(finding) }}
        />
      )}
    </Show>
  );
}

function Evidence({ run, finding }: { run: string; finding: Finding }) {
  const choices = useChoices(run).data;
  const curves = useCurves(run)(finding.key);
  const isSequence = finding.check === "collapse";
  useTitle(plain(finding.headline), plain(run));
  return (
    <>
      <Heading
        title={
          <>
            <Severity severity={finding.severity} /> {capital(plain(finding.headline))}
          </>
        }
        about={
          <p className="finding-text">
            <Sentence text={capital(finding.text)} />
          </p>
        }
      />
      <div className="pills ways">
        {choices &&
          leadsOf(run, finding, choices).map(([name, address]) => (
            <Button key={address} component={Link} variant="default" to={address}>
              {name}
            </Button>
          ))}
      </div>
      {curves?.[0] && (
        <Card title={isSequence ? "What moved, in order" : "By step"}>
          <Curves curves={curves} height={curves.length > 2 ? 70 : 120} isSequence={isSequence} />
        </Card>
      )}
      {finding.pair.length > 0 && <WithAndWithout run={run} finding={finding} />}
      {finding.examples.length > 0 && <Examples run={run} finding={finding} />}
    </>
  );
}

export function FindingPage() {
  const run = useRunId();
  const key = useQueryValues()[0].get("key");
  useKeys(ROW_KEYS);
  return (
    <Show answer={useOverview(run)}>
      {({ findings }) => {
        const finding = findings.find((each) => each.key === key);
        return finding ? (
          <Evidence run={run} finding={finding} />
        ) : (
          <Empty title="The run no longer has this finding">
            It may have passed, or another may now explain it. <Link to={to.overview(run)}>See the findings.</Link>
          </Empty>
        );
      }}
    </Show>
  );
}
