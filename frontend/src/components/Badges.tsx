import { Badge } from "@mantine/core";
import type { Row } from "../api/types";
import { counted, own, plain } from "../format";

const STATES: Record<string, [colour: string, meaning: string]> = {
  running: ["teal", "A process is still recording."],
  ended: ["gray", "Its processes have ended."],
  killed: ["red", "It did not end by itself."],
  unknown: ["orange", "One of its hosts has gone silent."],
};

export function RunState({ state }: { state: string }) {
  const [colour, meaning] = STATES[state] ?? ["orange", "Upgrade otel-rollout to read it."];
  return (
    <Badge color={colour} title={meaning} flex="none">
      {state}
    </Badge>
  );
}

export const FLAGS: Record<string, string> = {
  repetition: "The model fell into a loop.",
  garbled: "The model wrote garbled text.",
  truncated: "It hit the length limit.",
  empty_turn: "The model wrote nothing in a turn.",
  reward_error: "It has a reward although the reward function failed.",
  drift: "A turn did not begin with the last one's tokens.",
};

export function Outcome({ outcome }: { outcome: string }) {
  const colour = own({ open: "teal", unknown: "orange" }, outcome) ?? "red";
  return outcome === "ok" ? null : <Badge color={colour}>{outcome === "open" ? "running" : plain(outcome)}</Badge>;
}

export function Labels({ labels }: { labels: Record<string, string> }) {
  return Object.entries(labels).map(([name, value]) => (
    <Badge key={name} color="grape" maw={220} title={plain(`${name}: ${value}`)}>
      {plain(`${name}: ${value}`)}
    </Badge>
  ));
}

/** All that is unusual about a rollout. `outcome` may be newer than the row. */
export function Marks({ row, outcome = row?.outcome }: { row: Row | null; outcome?: string }) {
  return (
    <>
      {outcome && <Outcome outcome={outcome} />}
      {row && outcome === "ok" && row.failed_spans > 0 && (
        <Badge color="red">{counted(row.failed_spans, "failed span")}</Badge>
      )}
      {row?.flags.map((flag) => (
        <Badge key={flag} color="orange" title={FLAGS[flag]}>
          {flag}
        </Badge>
      ))}
      {row?.superseded && (
        <Badge color="gray" title="It was done again, and only the latest try counts.">
          superseded
        </Badge>
      )}
    </>
  );
}

export const Validation = () => <Badge color="cyan">validation</Badge>;
