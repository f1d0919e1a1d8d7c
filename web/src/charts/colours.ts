// Chooses the colours of a chart's series. Each colour can be seen on both the light and the dark background.

const PALETTE = [
  "#3b7ddd",
  "#e07b1f",
  "#24a068",
  "#d6496b",
  "#8d6bd9",
  "#1aa3b8",
  "#b08c1c",
  "#c45cc0",
  "#6f9a2a",
  "#7f8a99",
];

export const COLOUR_COUNT = PALETTE.length;

export function seriesColour(index: number): string {
  return PALETTE[index % PALETTE.length] ?? "";
}
