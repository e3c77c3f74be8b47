import { createTheme } from "@mantine/core";
import { useColorScheme, useLocalStorage } from "@mantine/hooks";

const small = { defaultProps: { size: "xs" } };

export const theme = createTheme({
  primaryColor: "indigo",
  components: {
    ...Object.fromEntries(
      ["Button", "TextInput", "Textarea", "NativeSelect", "Checkbox", "SegmentedControl"].map((name) => [name, small]),
    ),
    Badge: { defaultProps: { variant: "light", radius: "sm", tt: "none", fw: 600 } },
    // Locking would add a style element.
    Modal: { defaultProps: { lockScroll: false, closeButtonProps: { "aria-label": "Close" } } },
  },
});

type Scheme = "light" | "dark";

/** The system's choice, until the user makes one. */
export function useScheme(): [Scheme, () => void] {
  const system = useColorScheme(undefined, { getInitialValueInEffect: false });
  const [chosen, choose] = useLocalStorage<Scheme | null>({
    key: "otel-rollout-scheme",
    defaultValue: null,
    getInitialValueInEffect: false,
  });
  const scheme = chosen ?? system;
  return [scheme, () => choose(scheme === "dark" ? "light" : "dark")];
}

const COLOURS = ["#4c6ef5", "#f08c00", "#12b886", "#e64980", "#15aabf", "#9c5cf2", "#82a81e", "#b5651d"];
export const GREY = "#909296";
export const colour = (at: number) => COLOURS[at % COLOURS.length] as string;

/** Orange for the lowest, through grey, to blue for the highest. Colour-blind readers can tell these apart. */
export function rewardTint(value: number | null, low: number, high: number): string | undefined {
  if (value === null) return undefined;
  const place = high > low ? (2 * (value - low)) / (high - low) - 1 : 0;
  return `rgb(${place < 0 ? "240 110 0" : "66 120 245"} / ${0.06 + 0.4 * Math.abs(place)})`;
}
