import { useWindowEvent } from "@mantine/hooks";

const TYPED_IN = "textarea, select, [role=dialog], input:not([type=checkbox], [type=radio])";

/** By the character that is typed, so "?" and "/" work on any keyboard layout. */
export function useKeys(actions: Record<string, (() => unknown) | false | null | undefined>) {
  useWindowEvent("keydown", (event) => {
    const action = actions[event.key];
    const isShortcut = (event.ctrlKey || event.metaKey || event.altKey) && !event.getModifierState("AltGraph");
    if (action && !isShortcut && !(event.target instanceof Element && event.target.closest(TYPED_IN))) {
      event.preventDefault();
      // A key that is held down moves on, but must not set a label again and again.
      if (!event.repeat || "jk[]".includes(event.key)) action();
    }
  });
}

/** Moves the focus to the next or previous link that is marked as a row's. */
export function focusRow(by: 1 | -1): HTMLElement | undefined {
  const rows = [...document.querySelectorAll<HTMLElement>("a[data-row]")];
  const at = rows.indexOf(document.activeElement as HTMLElement);
  const next = at < 0 ? rows.find((row) => row.getBoundingClientRect().top > 60) : rows[at + by];
  next?.focus();
  return next;
}

export const ROW_KEYS = { j: () => focusRow(1), k: () => focusRow(-1) };
