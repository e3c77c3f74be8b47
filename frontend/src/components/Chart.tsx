/** Figures by step, as lines or as stacked bars. The wheel is left to the page. Drag to zoom, and click for a step. */
import { useLayoutEffect, useMemo, useRef, useState } from "react";
import uPlot from "uplot";
import { number, plain } from "../format";
import { useScheme } from "../theme";

export interface Line {
  name: string;
  colour: string;
  points: [step: number, value: number | null][];
  dashed?: boolean;
}

interface Props {
  label: string;
  lines: Line[];
  stacked?: boolean;
  height?: number;
  fromZero?: boolean;
  format?: (value: number) => string;
  onStep?: (step: number) => void;
}

const WHOLE_STEPS = [0, 1, 2, 3, 4, 5, 6, 7, 8].flatMap((power) => [1, 2, 5].map((each) => each * 10 ** power));
const FEW_POINTS = 60;

function aligned(lines: Line[]): { steps: number[]; values: (number | null | undefined)[][] } {
  const steps = [...new Set(lines.flatMap((line) => line.points.map(([step]) => step)))].sort((a, b) => a - b);
  // uPlot joins across an undefined value, and leaves a gap at a null.
  const values = lines.map((line) => new Map(line.points)).map((byStep) => steps.map((step) => byStep.get(step)));
  return { steps, values };
}

function series(line: Line, stacked?: boolean): uPlot.Series {
  if (stacked)
    return { fill: line.colour, width: 0, paths: uPlot.paths.bars?.({ size: [0.8, 40] }), points: { show: false } };
  const isFew = line.points.filter(([, value]) => value !== null).length <= FEW_POINTS;
  const points = { show: isFew || undefined, size: 5, fill: line.colour };
  return { stroke: line.colour, width: 1.75, dash: line.dashed ? [6, 4] : undefined, points };
}

/** Ticks that would read alike get all their digits. */
function tickLabels(ticks: number[], format: (value: number) => string): string[] {
  const labels = ticks.map((tick) => format(tick));
  return new Set(labels).size === labels.length ? labels : ticks.map((tick) => number(tick, 12));
}

export function Chart({ label, lines, stacked, height = 220, fromZero, format = number, onStep }: Props) {
  const ref = useRef<HTMLDivElement>(null);
  const [scheme] = useScheme();
  const [hidden, setHidden] = useState<string[]>([]);
  const [hover, setHover] = useState<{ at: number; left: number } | null>(null);
  const [zoom, setZoom] = useState<[number, number] | null>(null);
  const shown = useMemo(() => lines.filter((line) => !hidden.includes(line.name)), [lines, hidden]);
  const { steps, values } = useMemo(() => aligned(shown), [shown]);
  const latest = useRef({ onStep, format });
  latest.current = { onStep, format };

  useLayoutEffect(() => {
    const frame = ref.current;
    if (!frame || !steps.length) return;
    const [ink, rule] = scheme === "dark" ? ["#a6a7ab", "#ffffff14"] : ["#666c73", "#00000010"];
    const axis = {
      stroke: ink,
      font: "11px system-ui, sans-serif",
      grid: { stroke: rule, width: 1 },
      ticks: { show: false },
    };
    const totals = steps.map(() => 0);
    const stack = (row: (typeof values)[number]) =>
      row.map((value, at) => (totals[at] = (totals[at] ?? 0) + (value ?? 0)));
    // The tallest bars are drawn first, and the lower ones over them.
    const [drawn, data] = stacked ? [shown.toReversed(), values.map(stack).reverse()] : [shown, values];
    const margin = stacked || steps.length === 1 ? 0.6 : 0;
    const [first = 0, last = 0] = zoom ?? [steps[0], steps.at(-1)];
    const plot = new uPlot(
      {
        width: frame.clientWidth,
        height,
        padding: [10, 14, 0, 0],
        legend: { show: false },
        cursor: {
          y: false,
          drag: { x: true, y: false, setScale: false, dist: 6 },
          points: { show: !stacked && undefined },
        },
        scales: {
          x: { time: false, range: [first - margin, last + margin] },
          y: stacked || fromZero ? { range: (_, __, high) => [0, high > 0 ? high * 1.05 : 1] } : {},
        },
        axes: [
          { ...axis, size: 26, incrs: WHOLE_STEPS, grid: { show: false }, values: (_, ticks) => ticks.map(String) },
          {
            ...axis,
            size: (_, texts) => Math.max(40, ...(texts ?? []).map((text) => 14 + 6.5 * text.length)),
            values: (_, ticks) => tickLabels(ticks, latest.current.format),
          },
        ],
        series: [{}, ...drawn.map((line) => series(line, stacked))],
        hooks: {
          setCursor: [
            ({ cursor: { idx, left = 0 }, over }) =>
              setHover(idx == null ? null : { at: idx, left: left + over.offsetLeft }),
          ],
          setSelect: [
            (it) =>
              it.select.width > 0 &&
              setZoom([it.posToVal(it.select.left, "x"), it.posToVal(it.select.left + it.select.width, "x")]),
          ],
        },
      },
      [steps, ...data],
      frame,
    );
    plot.over.addEventListener("click", (event) => {
      const step = steps[plot.posToIdx(event.clientX - plot.over.getBoundingClientRect().left)];
      if (step !== undefined) latest.current.onStep?.(step);
    });
    const sizes = new ResizeObserver(() => plot.setSize({ width: frame.clientWidth, height }));
    sizes.observe(frame);
    return () => {
      sizes.disconnect();
      plot.destroy();
    };
  }, [height, scheme, stacked, fromZero, shown, steps, values, zoom]);

  const width = ref.current?.clientWidth ?? 0;
  const toggle = (name: string) =>
    setHidden(hidden.includes(name) ? hidden.filter((each) => each !== name) : [...hidden, name]);
  return (
    <div className={onStep ? "chart leads" : "chart"}>
      <div ref={ref} role="img" aria-label={label} style={{ height }} />
      {hover && steps[hover.at] !== undefined && (
        <div
          className="tip"
          style={hover.left > width / 2 ? { right: width - hover.left + 12 } : { left: hover.left + 12 }}
        >
          <strong>Step {steps[hover.at]}</strong>
          {shown.map((line, at) => {
            const value = values[at]?.[hover.at];
            return (
              value != null && (
                <div key={line.name}>
                  <i style={{ background: line.colour }} />
                  <span>{plain(line.name)}</span>
                  <b>{format(value)}</b>
                </div>
              )
            );
          })}
        </div>
      )}
      {zoom && (
        <button type="button" className="quiet unzoom" onClick={() => setZoom(null)}>
          Show all steps
        </button>
      )}
      {(lines.length > 1 || lines[0]?.name !== label) && (
        <div className="legend">
          {lines.map((line) => (
            <button
              key={line.name}
              type="button"
              aria-pressed={!hidden.includes(line.name)}
              onClick={() => toggle(line.name)}
            >
              <i className={line.dashed ? "dashed" : undefined} style={{ color: line.colour }} />
              <span>{plain(line.name)}</span>
            </button>
          ))}
        </div>
      )}
    </div>
  );
}
