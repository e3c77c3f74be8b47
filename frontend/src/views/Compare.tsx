/** Two runs' rewards, paired by prompt. */
import { Button, Pagination, Table } from "@mantine/core";
import { Link } from "react-router";
import { runPath, useAnswer } from "../api/hooks";
import { PAGE_SIZE } from "../api/reportList";
import type { Choices, Comparison, Differences } from "../api/types";
import { Choice, Typed } from "../components/Choice";
import { Card, FigureHeads, followRow, Heading, Stats } from "../components/Layout";
import { Empty, Show } from "../components/States";
import { count, counted, most, NONE, number, plain, signed } from "../format";
import { ROW_KEYS, useKeys } from "../keys";
import { to, useQueryValues, useTitle, withValues } from "../links";
import { useRuns } from "./Runs";

// A comparison is worked out anew when the page is loaded, or when the user asks.
const LOADED = String(Date.now());

const interval = (it: Differences) => it.interval?.map(signed).join(" to ") ?? "unknown";

function verdict({ interval }: Differences): string {
  if (!interval) return "One prompt is too few to tell";
  return interval[0] > 0
    ? "B is better on these prompts"
    : interval[1] < 0
      ? "B is worse on these prompts"
      : "Chance could explain this";
}

function Splits({ found }: { found: Comparison }) {
  return (
    <Card title={`By ${plain(found.by)}`}>
      <Table className="rows">
        <thead>
          <tr>
            <th>Value</th>
            <FigureHeads names={["Prompts", "A", "B", "B − A", "95% interval"]} />
          </tr>
        </thead>
        <tbody>
          {found.splits.map((each, at) => (
            <tr key={at}>
              <td>{each.value === null ? NONE : plain(each.value)}</td>
              {[
                count(each.prompts),
                number(each.mean_a),
                number(each.mean_b),
                signed(each.mean_difference),
                interval(each),
              ].map((text, column) => (
                <td key={column} className="figure">
                  {text}
                </td>
              ))}
            </tr>
          ))}
        </tbody>
      </Table>
    </Card>
  );
}

function Prompts({ found, runs }: { found: Comparison; runs: string[] }) {
  const [query, change] = useQueryValues();
  const only = query.get("only");
  const pairs = found.moved_most.filter((pair) => !only || pair.difference > 0 === (only === "better"));
  const page = Number(query.get("page")) || 1;
  const widest = most(found.moved_most.map((pair) => Math.abs(pair.difference)));
  const moved = found.better + found.worse;
  const filter = (
    <Choice
      inline
      label="Show"
      value={only}
      none="all that moved"
      options={[
        ["better", "higher in B"],
        ["worse", "lower in B"],
      ]}
      onChange={(value) => change({ only: value, page: null })}
    />
  );
  return (
    <Card title="Prompts, by how far they moved" aside={filter}>
      <p className="dim">
        Each figure is the mean over a run's rollouts of that prompt. A row opens one of the latest from each run, side
        by side.
        {moved > found.moved_most.length &&
          ` Of ${count(moved)} that moved, these are the first ${count(found.moved_most.length)}.`}
      </p>
      {!pairs.length && <Empty title="No prompt moved like this">Their mean rewards are the same in both runs.</Empty>}
      <Table className="rows fixed" hidden={!pairs.length}>
        <thead>
          <tr>
            <th>Prompt</th>
            {["Rollouts", "A", "B", "B − A"].map((name) => (
              <th key={name} className="figure w-90">
                {name}
              </th>
            ))}
            <th className="w-140" aria-label="The difference, drawn" />
          </tr>
        </thead>
        <tbody>
          {pairs.slice((page - 1) * PAGE_SIZE, page * PAGE_SIZE).map((pair) => (
            <tr key={pair.trace_ids[0]} onClick={followRow}>
              <td className="cut" title={plain(pair.prompt)}>
                <Link data-row to={to.pair(runs, pair.trace_ids)}>
                  {plain(pair.prompt ?? `Sample ${pair.sample_index}`)}
                </Link>
              </td>
              <td className="figure dim">{pair.rollouts.join(", ")}</td>
              <td className="figure">{number(pair.a)}</td>
              <td className="figure">{number(pair.b)}</td>
              <td className="figure">{signed(pair.difference)}</td>
              <td>
                <div
                  className={pair.difference > 0 ? "swing up" : "swing down"}
                  style={{ width: `${(50 * Math.abs(pair.difference)) / widest}%` }}
                />
              </td>
            </tr>
          ))}
        </tbody>
      </Table>
      <Pagination
        mt="sm"
        size="sm"
        hideWithOnePage
        withControls={false}
        total={Math.ceil(pairs.length / PAGE_SIZE)}
        value={page}
        onChange={(next) => change({ page: String(next) })}
      />
    </Card>
  );
}

function Result({ found, runs }: { found: Comparison; runs: string[] }) {
  const kind = found.validation ? "validation" : "training";
  if (!found.prompts) {
    return (
      <Empty title="These runs share no prompts">
        A has {counted(found.only_in_a, "prompt")} with a {kind} reward, and B has {count(found.only_in_b)}. Choose
        other runs, or an earlier first step.
      </Empty>
    );
  }
  return (
    <>
      <Stats
        items={[
          ["Mean reward, B − A", signed(found.mean_difference), verdict(found)],
          ["95% interval", interval(found), `A has ${number(found.mean_a)}, and B has ${number(found.mean_b)}`],
          [
            `Shared ${kind} prompts`,
            count(found.prompts),
            `${count(found.only_in_a)} are only in A, ${count(found.only_in_b)} only in B`,
          ],
          [
            "Higher, lower in B",
            `${count(found.better)}, ${count(found.worse)}`,
            `${count(found.prompts - found.better - found.worse)} are the same`,
          ],
        ]}
      />
      {found.by && <Splits found={found} />}
      <Prompts found={found} runs={runs} />
    </>
  );
}

export function Compare() {
  const [query, change] = useQueryValues();
  const [a, b] = [query.get("a"), query.get("b")];
  const names = useRuns().data?.map((run) => run.run_id) ?? [];
  const fields =
    useAnswer<Choices>(b && `${runPath(b)}/choices`).data?.fields.filter((field) => field.distinct_values <= 200) ?? [];
  const asked = withValues(query, { page: null, only: null, at: LOADED + (query.get("at") ?? "") });
  const answer = useAnswer<Comparison>(a && b ? "compare" : null, asked);
  const set = (name: string) => (value: string | null) => change({ [name]: value, page: null });
  useTitle("Compare");
  useKeys(ROW_KEYS);
  return (
    <>
      <Heading
        title="Compare two runs"
        about="Rewards are paired by prompt, so that the mix of prompts does not count."
      >
        <Button variant="default" onClick={() => change({ at: String(Date.now()) }, true)}>
          Work out again
        </Button>
      </Heading>
      <div className="card filters">
        <Choice label="Run A" value={a} none={a ? undefined : "choose"} options={names} onChange={set("a")} />
        <Choice label="Run B" value={b} none={b ? undefined : "choose"} options={names} onChange={set("b")} />
        <Choice label="Set" value={query.get("set")} none="training" options={["validation"]} onChange={set("set")} />
        <Typed
          label="From step"
          placeholder="the first"
          value={query.get("from_step") ?? ""}
          onDone={set("from_step")}
        />
        <Choice
          label="Split by"
          value={query.get("by")}
          none="nothing"
          options={fields.map((field) => field.name)}
          onChange={set("by")}
        />
      </div>
      {a && b ? (
        <Show answer={answer}>{(found) => <Result found={found} runs={[a, b]} />}</Show>
      ) : (
        <Empty title="Choose two runs">They are compared on the prompts that both have.</Empty>
      )}
    </>
  );
}
