// Switches between the light and the dark theme. Until the user chooses, the system's setting applies.

const STORAGE_KEY = "yard-theme";

export function applySavedTheme(): void {
  document.documentElement.style.colorScheme = localStorage.getItem(STORAGE_KEY) ?? "";
}

export function switchTheme(): void {
  const systemTheme = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  const next = (localStorage.getItem(STORAGE_KEY) ?? systemTheme) === "dark" ? "light" : "dark";
  if (next === systemTheme) localStorage.removeItem(STORAGE_KEY);
  else localStorage.setItem(STORAGE_KEY, next);
  applySavedTheme();
}
