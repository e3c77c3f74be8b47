/** Spans on a time axis, one to a row. Only the rows near the window are in the page. */
import { useWindowVirtualizer } from "@tanstack/react-virtual";
import { type ReactNode, useLayoutEffect, useRef, useState } from "react";
import { hasFailed, isUnfinished, seconds } from "../format";

const ROW_HEIGHT = 26;

interface BarProps {
  start: number;
  end: number | null;
  /** The axis's length. */
  whole: number;
  kind: string | null;
  outcome: string;
  title: string;
}

/** What never ended runs on to the axis's end, so that it cannot be taken for something quick. */
export function Bar({ start, end, whole, kind, outcome, title }: BarProps) {
  const isOpen = end === null || isUnfinished(outcome);
  const known = ["llm", "tool", "reward", "phase", "rollout", "step"].includes(kind ?? "") ? kind : "other";
  const share = (time: number) => `${(100 * time) / (whole || 1)}%`;
  return (
    <span
      className={`bar ${known} ${isOpen ? "unfinished" : ""} ${hasFailed(outcome) ? "failed" : ""}`}
      style={{ left: share(start), width: share((isOpen ? whole : end) - start) }}
      title={title}
    />
  );
}

export function Axis({ whole }: { whole: number }) {
  return (
    <div className="track axis">
      {[0, 0.25, 0.5, 0.75, 1].map((share) => (
        <span key={share} style={{ left: `${100 * share}%` }}>
          {share ? seconds(share * whole) : "0"}
        </span>
      ))}
    </div>
  );
}

export function BarLegend() {
  return (
    <div className="legend">
      {[
        ["llm", "model"],
        ["tool", "tool"],
        ["reward", "reward"],
        ["failed", "failed"],
        ["unfinished", "never ended"],
      ].map(([kind, name]) => (
        <span key={kind}>
          <i className={`bar other ${kind}`} />
          {name}
        </span>
      ))}
    </div>
  );
}

export function ManyRows({ count, row }: { count: number; row: (at: number) => ReactNode }) {
  const frame = useRef<HTMLDivElement>(null);
  const [scrollMargin, setMargin] = useState(0);
  useLayoutEffect(() => setMargin(Math.round((frame.current?.getBoundingClientRect().top ?? 0) + scrollY)));
  const rows = useWindowVirtualizer({ count, estimateSize: () => ROW_HEIGHT, overscan: 30, scrollMargin });
  return (
    <div ref={frame} className="many-rows" style={{ height: count * ROW_HEIGHT }}>
      {rows.getVirtualItems().map(({ index }) => (
        <div key={index} style={{ top: index * ROW_HEIGHT, height: ROW_HEIGHT }}>
          {row(index)}
        </div>
      ))}
    </div>
  );
}
