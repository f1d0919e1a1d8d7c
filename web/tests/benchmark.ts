// Measures the dashboard's first page, its list among a million tasks, and a log of a million lines. It prints its
// figures, and asserts nothing about time. YARD_BENCHMARK_TASKS sets another number of tasks.

import { writeFileSync } from "node:fs";
import { join } from "node:path";
import { type Locator, type Page, expect } from "@playwright/test";
import { openDashboard, test } from "./support/fixtures";

const TASK_COUNT = Number(process.env.YARD_BENCHMARK_TASKS ?? 1_000_000);
const JOBS_PER_SWEEP = 10_000;
const ROUNDS = 5;

/** Returns the median time, in milliseconds, from the start of a navigation until `content` is on the page. */
async function medianLoadTime(page: Page, url: string, content: Locator): Promise<number> {
  const times = [];
  for (let round = 0; round < ROUNDS; round++) {
    await page.goto(url, { waitUntil: "commit" });
    while ((await content.count()) === 0) await page.waitForTimeout(10);
    times.push(await page.evaluate(() => performance.now()));
  }
  return Math.round(times.sort((left, right) => left - right)[ROUNDS >> 1] ?? 0);
}

test("the first page, a million tasks and a million lines", async ({ page, newServer: server }) => {
  test.setTimeout(0);
  await server.start();
  await openDashboard(page, server.admin);
  const firstPageBytes = await page.evaluate(() => {
    const entries = [...performance.getEntriesByType("navigation"), ...performance.getEntriesByType("resource")];
    return (entries as PerformanceResourceTiming[]).reduce((total, entry) => total + entry.encodedBodySize, 0);
  });
  console.log(`The first page takes ${Math.round(firstPageBytes / 1000)} KB compressed.`);

  const [shortLog, longLog] = [
    await server.admin.submit("seq 999001 1000000"),
    await server.admin.submit("seq 1000000"),
  ];
  await server.admin.yard("wait", shortLog, longLog);
  const lastLine = page.locator(".log > div:last-child", { hasText: "1000000" });
  const shortLogTime = await medianLoadTime(page, `${server.url}/tasks/${shortLog}`, lastLine);
  const longLogTime = await medianLoadTime(page, `${server.url}/tasks/${longLog}`, lastLine);
  console.log(`A log of a million lines opens in ${longLogTime} ms, and a log of a thousand in ${shortLogTime} ms.`);

  const devTools = await page.context().newCDPSession(page);
  for (const windows of [10, 190]) {
    for (let count = 0; count < windows; count++) {
      const firstLine = await page.locator(".log > div").first().textContent();
      await page.locator(".log").evaluate((log) => log.scrollTo({ top: 0 }));
      await expect(page.locator(".log > div").first()).not.toHaveText(firstLine ?? "");
    }
    await devTools.send("HeapProfiler.collectGarbage");
    const megabytes = (await devTools.send("Runtime.getHeapUsage")).usedSize / 1e6;
    const scrolledLines = 1_000_000 - Number(await page.locator(".log > div").first().textContent());
    console.log(`After scrolling back ${scrolledLines} lines, the page's heap has ${megabytes.toFixed(1)} MB.`);
  }

  await page.goto("about:blank");
  await server.admin.yard("vc", "update", "default", "--set", "drained=true");
  const values = JSON.stringify(Array.from({ length: 100 }, (_, index) => index));
  writeFileSync(join(server.admin.home, "sweep.yaml"), `command: ["true"]\nmatrix: {A: ${values}, B: ${values}}\n`);
  const fiftiethRow = page.locator("tbody tr:nth-child(50)");
  for (let count = JOBS_PER_SWEEP; count <= TASK_COUNT; count += JOBS_PER_SWEEP) {
    await server.admin.yard("run", "--detach", "sweep.yaml");
    if (count > JOBS_PER_SWEEP && count < TASK_COUNT) continue;
    console.log(
      `Among ${count} tasks, the list appears in ${await medianLoadTime(page, `${server.url}/tasks`, fiftiethRow)} ms.`,
    );
    await page.goto("about:blank");
  }
  await server.discard();
});
