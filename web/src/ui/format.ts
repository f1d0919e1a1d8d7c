// Turns numbers, times and ids into text.

import { type Timestamp, timestampMs } from "@bufbuild/protobuf/wkt";
import type { MeasuredUsage } from "@proto/health_pb";

/** Matches the id of a task or a sweep within a message. */
export const ID_PATTERN = /([0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12})/g;

export function shortId(id: string): string {
  return id.slice(0, 8);
}

/** Writes a count with its noun, such as "1 task" or "2,000 tasks". */
export function formatCount(count: number | bigint, noun: string): string {
  return `${count.toLocaleString("en")} ${noun}${Number(count) === 1 ? "" : "s"}`;
}

/** Writes a duration with its two largest units, such as "2h 5m". */
export function formatDuration(milliseconds: number): string {
  const seconds = Math.max(0, Math.round(milliseconds / 1000));
  const minutes = Math.floor(seconds / 60);
  const hours = Math.floor(minutes / 60);
  if (milliseconds < 1000) return "<1s";
  if (minutes === 0) return `${seconds}s`;
  if (hours === 0) return `${minutes}m ${seconds % 60}s`;
  return hours < 24 ? `${hours}h ${minutes % 60}m` : `${Math.floor(hours / 24)}d ${hours % 24}h`;
}

/**
 * Writes a time in the browser's time zone. The date is left out if it is today's, and the year if it is this year's.
 */
export function formatTime(time: Timestamp | undefined): string {
  if (!time) return "";
  const date = new Date(timestampMs(time));
  const today = new Date();
  if (date.toDateString() === today.toDateString()) return date.toLocaleTimeString(undefined, { hourCycle: "h23" });
  const year = date.getFullYear() === today.getFullYear() ? undefined : "numeric";
  return date.toLocaleString(undefined, {
    year,
    month: "short",
    day: "numeric",
    hour: "2-digit",
    minute: "2-digit",
    hourCycle: "h23",
  });
}

/** Writes a measured value with four significant digits. */
export function formatValue(value: number | undefined): string {
  if (value === undefined) return "";
  const magnitude = Math.abs(value);
  if (value !== 0 && (magnitude < 1e-3 || magnitude >= 1e7)) return value.toExponential(2).replace(/\.?0+e/, "e");
  return String(magnitude >= 1000 ? Math.round(value) : Number(value.toPrecision(4)));
}

export function formatBytes(bytes: bigint): string {
  const units = ["B", "KiB", "MiB", "GiB", "TiB"];
  const power = Math.min(units.length - 1, Math.floor(Math.log2(Number(bytes) || 1) / 10));
  return `${Number((Number(bytes) / 1024 ** power).toFixed(1))} ${units[power]}`;
}

/** Writes the mean utilization of the measured GPUs, or "" if no GPU was measured. */
export function formatGpuUtilization(usage: MeasuredUsage | undefined): string {
  return usage?.gpus ? `${Math.round(usage.gpuUtilization)}%` : "";
}

/** Turns the name of an enum's value, such as `STOPPED_EARLY`, into words. */
export function formatEnumName(name = ""): string {
  return name.charAt(0) + name.slice(1).toLowerCase().replaceAll("_", " ");
}

export function sum(values: (number | bigint)[]): number {
  return values.reduce<number>((total, value) => total + Number(value), 0);
}
