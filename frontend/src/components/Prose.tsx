/** A run's text, whole and as text. A long one is cut into blocks that the browser lays out only when they are near. */
import { memo, type ReactNode } from "react";
import { ACTING, spelled } from "../format";
import { escaped } from "../messages";

const BLOCK = 4000;
const MOST_MARKS = 200;
type Mark = [start: number, end: number, kind: string];

function blockEnds(text: string): number[] {
  const ends = [];
  for (let start = 0; text.length - start > BLOCK; ) {
    const piece = text.slice(start, start + BLOCK);
    const gap = ["\n", " "].map((each) => piece.lastIndexOf(each)).find((at) => at > BLOCK / 8);
    start += gap ? gap + 1 : BLOCK - Number(/[\ud800-\udbff]$/.test(piece));
    ends.push(start);
  }
  return [...ends, text.length];
}

function visible(text: string, key: string): ReactNode[] {
  const nodes: ReactNode[] = [];
  let done = 0;
  for (const { 0: run, index } of text.matchAll(new RegExp(`${ACTING.source}+`, "gu"))) {
    // A carriage return before a line's end does nothing.
    const shown = text[index + run.length] === "\n" ? run.replace(/\r$/, "") : run;
    nodes.push(text.slice(done, index));
    if (shown) {
      nodes.push(
        <span key={`${key} ${index}`} className="control" title="A control character, spelled out">
          {shown.replace(ACTING, spelled)}
        </span>,
      );
    }
    done = index + run.length;
  }
  return [...nodes, text.slice(done)];
}

function marked(text: string, start: number, end: number, marks: Mark[]): ReactNode[] {
  const nodes: ReactNode[] = [];
  let done = start;
  for (const [from, to, kind] of marks) {
    if (to <= done || from >= end) continue;
    const [first, last] = [Math.max(from, done), Math.min(to, end)];
    nodes.push(
      ...visible(text.slice(done, first), `${done}`),
      <mark key={first} className={kind}>
        {visible(text.slice(first, last), "")}
      </mark>,
    );
    done = last;
  }
  return [...nodes, ...visible(text.slice(done, end), `${done}`)];
}

interface Props {
  text: string;
  /** Marked wherever it occurs. */
  find?: string;
  /** Where this text parts from another. */
  parts?: number;
  mono?: boolean;
}

export const Prose = memo(function Prose({ text, find, parts, mono }: Props) {
  const marks: Mark[] = [];
  for (const found of find ? text.matchAll(new RegExp(escaped(find), "gi")) : []) {
    if (marks.push([found.index, found.index + found[0].length, "found"]) === MOST_MARKS) break;
  }
  if (parts !== undefined) {
    const word = text.slice(parts, parts + 200).match(/^\s*\S{0,24}/u)?.[0] ?? "";
    marks.push([parts, parts + word.length, "parts"]);
  }
  marks.sort((a, b) => a[0] - b[0]);
  const ends = blockEnds(text);
  return (
    <div className={mono ? "prose mono" : "prose"}>
      {ends.map((end, at) => (
        <div key={end} className={ends.length > 1 ? "block" : undefined}>
          {marked(text, ends[at - 1] ?? 0, end, marks)}
          {end === parts && end === text.length && <mark className="parts end">ends here</mark>}
        </div>
      ))}
    </div>
  );
});
