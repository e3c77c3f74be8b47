/** Asking the server. An answer that takes long comes as 202, with how far the work is, until it is there. */
import type { Progress } from "./types";

export interface Pending {
  pending: string;
  progress: Progress | null;
  version: string | null;
}

export class Refusal extends Error {
  constructor(
    message: string,
    readonly status: number,
  ) {
    super(message);
  }
}

interface Options {
  signal?: AbortSignal;
  body?: unknown;
  onPending?: (pending: Pending) => void;
}

const GONE = "The viewer does not answer. Start `otel-rollout view` again, and open the address that it prints.";

export async function ask<T>(path: string, query: URLSearchParams, options: Options = {}): Promise<T> {
  const { signal, body, onPending } = options;
  const sent = body === undefined ? {} : { method: "POST", body: JSON.stringify(body) };
  const given = new URLSearchParams(query);
  for (;;) {
    const headers = { "Content-Type": "application/json" };
    const response = await fetch(`api/${path}?${given}`, { signal, headers, ...sent }).catch((error) => {
      throw signal?.aborted ? error : new Refusal(GONE, 0);
    });
    const answer = await response.json().catch(() => null);
    if (!response.ok || answer === null) {
      const unexplained = `The viewer answered ${response.status}. The terminal that runs it may say why.`;
      throw new Refusal(answer?.error ?? unexplained, response.status);
    }
    if (response.status !== 202) return answer;
    if (answer.version) given.set("version", answer.version);
    onPending?.(answer);
  }
}
