/** The mean reward and its parts by step, for training and validation, whole or split by a field. */
import { useMemo } from "react";
import { runPath, useAnswer } from "../../api/hooks";
import type { Choices, Split, StepFigures } from "../../api/types";
import { Chart, type Line } from "../../components/Chart";
import { Choice } from "../../components/Choice";
import { Card } from "../../components/Layout";
import { Empty, Show } from "../../components/States";
import { counted, finite, grouped, own, plain } from "../../format";
import { useQueryValues } from "../../links";
import { colour, GREY } from "../../theme";

const FIRST_PARTS = 6;

function linesOf(steps: StepFigures[], part: string | null, split?: Split): Line[] {
  const sets = [...new Set(steps.map((step) => step.set))].filter((set) => set !== null);
  const rows = steps.filter((step) => step.step !== null);
  const lines = [...grouped(rows, (step) => JSON.stringify([step.validate, step.value, step.set])).entries()]
    .sort(([a], [b]) => a.localeCompare(b))
    .map(([, same]): Line => {
      const { validate, set, value } = same[0] as StepFigures;
      const which = validate ? (sets.length > 1 ? `validation (${set})` : "validation") : "training";
      const name =
        value == null
          ? "(without the field)"
          : value < 0
            ? `(${counted(split?.other_values ?? 0, "other value")})`
            : split?.values[value] || '""';
      return {
        name: split ? `${name}${validate ? `, ${which}` : ""}` : which,
        colour: split
          ? value == null || value < 0
            ? GREY
            : colour(value)
          : colour(validate ? 1 + sets.indexOf(set ?? "") : 0),
        dashed: validate,
        points: same.map((step) => [
          step.step ?? 0,
          finite(part === null ? step.reward_mean : own(step.reward_parts, part)),
        ]),
      };
    });
  return lines.filter((line) => line.points.some(([, value]) => value !== null));
}

interface ChartsProps {
  steps: StepFigures[];
  series: string;
  split?: Split;
  onStep: (step: number) => void;
}

function Charts({ steps, series, split, onStep }: ChartsProps) {
  const [query, change] = useQueryValues();
  const [whole, parts] = useMemo(() => {
    const rows = steps.filter((step) => step.series === series);
    const names = [...new Set(rows.flatMap((step) => Object.keys(step.reward_parts)))].sort();
    const each = names.map((name) => ({ name, lines: linesOf(rows, name, split) }));
    return [linesOf(rows, null, split), each.filter(({ lines }) => lines.length)];
  }, [steps, series, split]);
  const shown = query.has("parts") ? parts : parts.slice(0, FIRST_PARTS);
  return (
    <>
      {whole.length ? (
        <Chart label="Mean reward by step" lines={whole} height={240} onStep={onStep} />
      ) : (
        <Empty title="No rollout has both a reward and a step">
          Give them with <code>set_reward</code> and <code>training_step</code>.
        </Empty>
      )}
      <div className="charts">
        {shown.map(({ name, lines }) => (
          <div key={name}>
            <h3>Part: {plain(name)}</h3>
            <Chart label={`Reward part ${plain(name)} by step`} lines={lines} height={150} onStep={onStep} />
          </div>
        ))}
      </div>
      {shown.length < parts.length && (
        <button type="button" className="quiet" onClick={() => change({ parts: "all" }, true)}>
          Show all {parts.length} parts
        </button>
      )}
    </>
  );
}

export function Rewards({ run, fields, ...rest }: ChartsProps & { run: string; fields: Choices["fields"] }) {
  const [query, change] = useQueryValues();
  const by = query.get("by");
  const split = useAnswer<Split>(by && `${runPath(run)}/split`, { by: by ?? "" });
  const choice = (
    <Choice
      inline
      label="Split by"
      value={by}
      none="nothing"
      options={fields.map((field) => field.name)}
      onChange={(value) => change({ by: value })}
    />
  );
  return (
    <Card title="Mean reward by step" aside={(fields.length > 0 || by) && choice}>
      {by ? (
        <Show answer={split}>{(found) => <Charts key={by} {...rest} steps={found.steps} split={found} />}</Show>
      ) : (
        <Charts {...rest} />
      )}
    </Card>
  );
}
