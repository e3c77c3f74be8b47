/** The tokens that the model was given and that it wrote, coloured by logprob or by what the trainer recorded. */
import { Alert, Badge } from "@mantine/core";
import { useIntersection } from "@mantine/hooks";
import { useState } from "react";
import { Link } from "react-router";
import { rolloutPath, useAnswer } from "../../api/hooks";
import type { Tokens as Data, Rollout, Stretch } from "../../api/types";
import { Choice } from "../../components/Choice";
import { Empty, Show } from "../../components/States";
import { count, counted, least, mean, number, own, plain } from "../../format";
import { to, useQueryValues } from "../../links";
import { byLogprob, COLOURINGS, LOGPROB_KEY, type Paint } from "./tokenColours";

const CHUNK = 400;

interface Sequence {
  size: number;
  ids: number[] | null;
  texts: string[] | null;
  /** Of the first token. */
  position: number | null;
  paint?: (at: number) => Paint;
  /** The one token that is ringed, and why. */
  ringed?: [at: number, why: "drift" | "worst"];
}

/** The sign for a line's end comes from the style sheet, so that it is not copied with the text. */
const withLineEnds = (text: string) =>
  plain(text)
    .split(/(?=\n)/)
    .map((piece, at) => (piece.startsWith("\n") ? <i key={at}>{piece}</i> : piece));

/** A long rollout has too many tokens for the page, so a chunk is drawn when it first comes near. */
function Chunk({ tokens, first }: { tokens: Sequence; first: number }) {
  const { ids, texts, position, paint, ringed } = tokens;
  const showsIds = useQueryValues()[0].has("as");
  const { ref, entry } = useIntersection({ rootMargin: "1500px" });
  const [isDrawn, setDrawn] = useState(false);
  if (entry?.isIntersecting && !isDrawn) setDrawn(true);
  const size = Math.min(tokens.size - first, CHUNK);
  if (!isDrawn && !(ringed && ringed[0] >= first && ringed[0] < first + size))
    return <div ref={ref} style={{ height: 24 * Math.ceil(size / 20) }} />;
  return Array.from({ length: size }, (_, offset) => {
    const at = first + offset;
    const [id, text, { background, kind, about } = {}] = [ids?.[at], texts?.[at], paint?.(at)];
    const isId = text === undefined || (showsIds && id !== undefined);
    const facts = [
      text !== undefined && plain(JSON.stringify(text)),
      id !== undefined && `id ${id}`,
      position !== null && `position ${position + at}`,
      about,
    ];
    return (
      <span
        key={at}
        className={["token", isId && "id", kind, ringed?.[0] === at && ringed[1]].filter(Boolean).join(" ")}
        style={{ background }}
        title={facts.filter(Boolean).join("\n")}
      >
        {isId ? plain(String(id ?? `#${at}`)) : text && withLineEnds(text)}
      </span>
    );
  });
}

function TokenList(tokens: Sequence) {
  return (
    <div className="tokens mono">
      {Array.from({ length: Math.ceil(tokens.size / CHUNK) }, (_, at) => (
        <Chunk key={at} tokens={tokens} first={at * CHUNK} />
      ))}
    </div>
  );
}

function nameOf({ kind, continues, drift }: Stretch, isFirst: boolean): string {
  if (kind === "model") return "Written by the model";
  if (kind === "replaced") return "Earlier tokens that the next prompt did not repeat";
  if (isFirst) return "Prompt";
  if (continues) return "Given to the model";
  return drift == null ? "Another prompt" : "What the model was given in their place";
}

function StretchView({ stretch, isFirst }: { stretch: Stretch; isFirst: boolean }) {
  const { kind, position, drift, logprobs, stray_logprobs: stray } = stretch;
  const size = Math.max(stretch.ids.length, stretch.texts?.length ?? 0);
  const known = logprobs?.map((each) => Number(each ?? Number.NaN)).filter((each) => !Number.isNaN(each)) ?? [];
  const facts = [
    kind === "replaced" && (stretch.count ?? 0) > size
      ? `the first ${size} of ${counted(stretch.count ?? 0, "token")}`
      : counted(size, "token"),
    Boolean(position) && `from position ${count(position ?? 0)}`,
    known.length > 0 && `mean logprob ${number(mean(known))}, lowest ${number(least(known))}`,
    logprobs && known.length < size && `${count(size - known.length)} with a logprob that is missing or NaN`,
  ];
  return (
    <section className={`stretch ${kind}`}>
      <h3>
        {(kind === "replaced" || drift != null) && (
          <Badge color="red">{drift == null ? "drift" : `drift at ${count(drift)}`}</Badge>
        )}
        {nameOf(stretch, isFirst)}
        <span className="dim">{facts.filter(Boolean).join(", ")}</span>
      </h3>
      {stray && (
        <p className="error">
          It came with {counted(stray, "logprob")} for {counted(size, "token")}, so it is not known whose they are.
        </p>
      )}
      <TokenList
        {...stretch}
        size={size}
        paint={logprobs ? (at) => byLogprob(logprobs[at]) : undefined}
        ringed={drift == null || position === null ? undefined : [drift - position, "drift"]}
      />
    </section>
  );
}

function Key({ name, shades }: { name: string; shades: [string, Paint][] }) {
  return (
    <span>
      <span className="dim">{name}</span>{" "}
      {shades.map(([text, { background, kind = "" }]) => (
        <span key={text} className={`token id ${kind}`} style={{ background }}>
          {text}
        </span>
      ))}
    </span>
  );
}

function Stretches({ run, rollout, data }: { run: string; rollout: Rollout; data: Data }) {
  const { stretches, trained, is_cut, has_wrong_tokenizer } = data;
  const [query, change] = useQueryValues();
  const offered = Object.keys(COLOURINGS).filter((name) => trained && own(COLOURINGS, name)?.has(trained));
  const chosen = offered.find((name) => name === query.get("colour")) ?? (stretches.length ? null : offered[0]);
  const colouring = own(COLOURINGS, chosen ?? "");
  const shown = trained && colouring ? [trained] : stretches;
  const [hasTexts, hasIds] = [shown.some((each) => each.texts), shown.some((each) => each.ids?.length)];
  const hasFigures = rollout.row?.mismatch != null || rollout.row?.entropy != null;
  return (
    <>
      {has_wrong_tokenizer && (
        <Alert color="orange" mb="sm">
          The tokenizer that the viewer was given does not turn these ids into the text that was recorded, so they are
          shown as ids.
        </Alert>
      )}
      {is_cut && (
        <Alert color="orange" mb="sm">
          This rollout passed the size limit when it was recorded, so some ids or logprobs may be missing.
        </Alert>
      )}
      <div className="token-key">
        {colouring ? (
          <Key name={colouring.name} shades={colouring.key} />
        ) : stretches.some((each) => each.logprobs) ? (
          <Key name="Logprob" shades={LOGPROB_KEY} />
        ) : (
          !stretches.some((each) => each.stray_logprobs) && <span className="dim">No logprobs were recorded.</span>
        )}
        <span className="grow" />
        {offered.length > 0 && (
          <Choice
            inline
            label="Colour by"
            value={chosen ?? null}
            none={stretches.length ? "logprob" : undefined}
            options={offered}
            onChange={(value) => change({ colour: value }, true)}
          />
        )}
        {hasTexts && hasIds && (
          <Choice
            inline
            label="Show"
            value={query.get("as")}
            none="text"
            options={["ids"]}
            onChange={(value) => change({ as: value }, true)}
          />
        )}
        {hasIds && !hasTexts && !has_wrong_tokenizer && (
          <span className="dim">
            This run has no tokenizer. For each token's text, run{" "}
            <code>otel-rollout view --tokenizer MODEL_FOLDER</code>.
          </span>
        )}
        {hasFigures && !trained && <OnlyTheWorst run={run} />}
      </div>
      {trained && colouring ? (
        <section className="stretch model">
          <h3>
            As the trainer saw it
            <span className="dim">
              {counted(trained.in_loss.length, "token")} from the first in the loss mask to the last, with{" "}
              {count(trained.in_loss.filter(Boolean).length)} in the loss
              {!hasIds && !hasTexts && ". It gave no ids, so they are numbered."}
            </span>
          </h3>
          <TokenList
            {...trained}
            size={trained.in_loss.length}
            position={null}
            paint={(at) => colouring.paint(trained, at)}
            ringed={chosen === "mismatch" && trained.worst !== null ? [trained.worst, "worst"] : undefined}
          />
        </section>
      ) : (
        stretches.map((stretch, at) => <StretchView key={at} stretch={stretch} isFirst={at === 0} />)
      )}
    </>
  );
}

const OnlyTheWorst = ({ run }: { run: string }) => (
  <span className="dim">
    The trainer's values for each token are kept only for{" "}
    <Link to={to.list(run, { token_values: "1", sort: "-mismatch" })}>the worst rollouts of each step</Link>.
  </span>
);

export function Tokens({ run, rollout }: { run: string; rollout: Rollout }) {
  const answer = useAnswer<Data>(rollout.has_tokens ? `${rolloutPath(run, rollout.trace_id)}/tokens` : null);
  if (rollout.has_tokens)
    return <Show answer={answer}>{(data) => <Stretches run={run} rollout={rollout} data={data} />}</Show>;
  return (
    <Empty title="No token ids were recorded">
      They appear when a model call takes <code>prompt_ids</code> and returns <code>token_ids</code>, and are coloured
      if it also returns <code>log_probs</code>.{" "}
      {(rollout.row?.mismatch ?? rollout.row?.entropy) != null && <OnlyTheWorst run={run} />}
    </Empty>
  );
}
