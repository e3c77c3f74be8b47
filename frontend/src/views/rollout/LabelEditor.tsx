/** Labels and a note, all within reach of the keyboard. A note is the label named "note". */
import { Button, Kbd, Pill, Textarea, TextInput } from "@mantine/core";
import { useMutation } from "@tanstack/react-query";
import { useRef, useState } from "react";
import { client, question, refreshRun, rolloutPath, useChoices, useRun } from "../../api/hooks";
import { report } from "../../api/report";
import { ask } from "../../api/server";
import type { Rollout } from "../../api/types";
import { Card } from "../../components/Layout";
import { Sentence } from "../../components/States";
import { plain } from "../../format";
import { useKeys } from "../../keys";
import { Pairs } from "./Facts";

type Labels = Record<string, string>;

/** What could not be stored. It outlives the page, since the reader may have gone on to the next rollout. */
let lost: { trace: string; message: string } | null = null;

function useStoring(run: string, trace: string) {
  const path = rolloutPath(run, trace);
  const { queryKey } = question(path);
  return useMutation({
    // One after another, so that the last key pressed wins.
    scope: { id: "labels" },
    mutationKey: ["labels"],
    mutationFn: (labels: Labels) => ask(`${path}/labels`, new URLSearchParams(), { body: labels }),
    onMutate: (labels) => {
      lost = null;
      client.cancelQueries({ queryKey, exact: true });
      client.setQueryData<Rollout>(queryKey, (old) => old && { ...old, labels: { ...old.labels, ...labels } });
    },
    onError: ({ message }) => {
      lost = { trace, message };
    },
    onSettled: () => {
      if (client.isMutating({ mutationKey: ["labels"] }) <= 1) refreshRun(run);
    },
  });
}

function Editor({ run, rollout }: { run: string; rollout: Rollout }) {
  const { note = "", ...labels } = rollout.labels;
  const storing = useStoring(run, rollout.trace_id);
  const known = useChoices(run).data?.labels.filter((label) => label.name !== "note") ?? [];
  const unsent = Object.entries(useRun(run).data?.unsent_labels ?? {});
  const [typed, setTyped] = useState("");
  const [draft, setDraft] = useState<string | null>(null);
  const [labelInput, noteInput] = [useRef<HTMLInputElement>(null), useRef<HTMLTextAreaElement>(null)];
  const judge = (verdict: string) => storing.mutate({ verdict: labels.verdict === verdict ? "" : verdict });
  useKeys({
    g: () => judge("good"),
    b: () => judge("bad"),
    l: () => labelInput.current?.focus(),
    n: () => noteInput.current?.focus(),
  });

  // What is refused comes back into its field, to be mended.
  function storeTyped() {
    const [name = "", ...value] = typed.split("=");
    if (!typed.trim()) return;
    setTyped("");
    storing
      .mutateAsync({ [name.trim()]: value.length ? value.join("=").trim() : "true" })
      .catch(() => setTyped((now) => now || typed));
  }

  function storeNote() {
    setDraft(null);
    if (draft !== null && draft.trim() !== note)
      storing.mutateAsync({ note: draft.trim() }).catch(() => setDraft((now) => now ?? draft));
  }

  return (
    <Card
      title="Labels"
      aside={
        <span className="dim" role="status">
          {storing.isPending ? "Saving…" : storing.isSuccess && "Saved"}
        </span>
      }
    >
      <div className="labels">
        <Button.Group>
          {(
            [
              ["good", "Good", "teal"],
              ["bad", "Bad", "red"],
            ] as const
          ).map(([verdict, name, colour]) => (
            <Button
              key={verdict}
              fullWidth
              color={colour}
              variant={labels.verdict === verdict ? "filled" : "default"}
              aria-pressed={labels.verdict === verdict}
              onClick={() => judge(verdict)}
              rightSection={
                <Kbd size="xs" aria-hidden>
                  {verdict[0]}
                </Kbd>
              }
            >
              {name}
            </Button>
          ))}
        </Button.Group>
        <div className="pills">
          {Object.entries(labels).map(
            ([name, value]) =>
              value && (
                <Pill
                  key={name}
                  title={plain(value)}
                  withRemoveButton
                  removeButtonProps={{ "aria-label": `Remove ${plain(name)}`, "aria-hidden": false, tabIndex: 0 }}
                  onRemove={() => storing.mutate({ [name]: "" })}
                >
                  {plain(`${name}: ${value}`)}
                </Pill>
              ),
          )}
        </div>
        <TextInput
          ref={labelInput}
          aria-label="Add a label"
          placeholder="name=value, then Enter"
          list="labels"
          autoComplete="off"
          rightSection={<Kbd size="xs">l</Kbd>}
          value={typed}
          onChange={(event) => setTyped(event.target.value)}
          onKeyDown={(event) => {
            if (event.nativeEvent.isComposing) return;
            if (event.key === "Enter") storeTyped();
            if (event.key === "Enter" || event.key === "Escape") event.currentTarget.blur();
          }}
        />
        <datalist id="labels">
          {known.flatMap(({ name, values }) =>
            values.map((value) => <option key={name + value} value={`${name}=${value}`} />),
          )}
        </datalist>
        <Textarea
          ref={noteInput}
          aria-label="Note"
          placeholder="A note. Enter saves it, and Shift+Enter begins a line."
          rows={3}
          resize="vertical"
          rightSection={<Kbd size="xs">n</Kbd>}
          value={draft ?? note}
          onChange={(event) => setDraft(event.target.value)}
          onBlur={storeNote}
          onKeyDown={(event) => {
            if (
              !event.nativeEvent.isComposing &&
              (event.key === "Escape" || (event.key === "Enter" && !event.shiftKey))
            ) {
              event.preventDefault();
              event.currentTarget.blur();
            }
          }}
        />
        {lost && (
          <div className="error" role="alert">
            <Sentence
              text={`Not saved${lost.trace === rollout.trace_id ? "" : ` on ${lost.trace.slice(0, 8)}`}: ${lost.message}`}
            />
          </div>
        )}
        {unsent.map(([backend, reason]) => (
          <div key={backend} className="dim">
            <Sentence text={`Saved, but not yet sent to ${backend}: ${reason}. \`otel-rollout export\` tries again.`} />
          </div>
        ))}
      </div>
    </Card>
  );
}

export function LabelEditor({ run, rollout }: { run: string; rollout: Rollout }) {
  if (!report) return <Editor run={run} rollout={rollout} />;
  const labels = Object.entries(rollout.labels);
  return (
    labels.length > 0 && (
      <Card title="Labels">
        <Pairs items={labels.map(([name, value]) => [name, plain(value)])} />
      </Card>
    )
  );
}
