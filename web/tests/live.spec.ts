// Tests that the dashboard stays current: across outages, in many tabs, and through a long log.

import { writeFileSync } from "node:fs";
import { join } from "node:path";
import { type Page, expect } from "@playwright/test";
import { openDashboard, test } from "./support/fixtures";

function logLines(page: Page): Promise<string[]> {
  return page.locator(".log > div").allTextContents();
}

function numbers(first: number, last: number): string[] {
  return Array.from({ length: last - first + 1 }, (_, index) => String(first + index));
}

test("after a crash of the server and after a lost network, the page says so and then misses no line", async ({
  page,
  server,
}) => {
  const awaitFile = (name: string) => `until [ -e ${join(server.folder, name)} ]; do sleep 0.1; done`;
  const id = await server.admin.submit(`seq 1 3; ${awaitFile("first")}; seq 4 6; ${awaitFile("second")}; seq 7 9`);
  await openDashboard(page, server.admin, `/tasks/${id}`);
  await expect.poll(() => logLines(page)).toEqual(numbers(1, 3));
  const banner = page.getByText("The connection to the server is lost");

  await server.crash();
  await expect(banner).toBeVisible();
  writeFileSync(join(server.folder, "first"), "");
  await server.start();
  await expect(banner).toBeHidden();
  await expect.poll(() => logLines(page)).toEqual(numbers(1, 6));

  await page.context().setOffline(true);
  await expect(banner).toBeVisible();
  writeFileSync(join(server.folder, "second"), "");
  await server.admin.yard("wait", id);
  await page.context().setOffline(false);
  await expect(page.getByText("Succeeded")).toBeVisible();
  await expect.poll(() => logLines(page)).toEqual(numbers(1, 9));
});

test("twenty tabs each follow a log", async ({ page, server }) => {
  const gate = join(server.folder, "gate");
  const id = await server.admin.submit(`echo before; until [ -e ${gate} ]; do sleep 0.1; done; echo after`);
  await openDashboard(page, server.admin);
  const tabs = [];
  for (let count = 0; count < 20; count++) {
    const tab = await page.context().newPage();
    await tab.goto(`${server.url}/tasks/${id}`);
    await expect(tab.getByText("before")).toBeVisible();
    tabs.push(tab);
  }

  writeFileSync(gate, "");
  for (const tab of tabs) {
    await expect(tab.getByText("after")).toBeVisible();
    await expect(tab.getByText("Succeeded")).toBeVisible();
  }
});

test("a long log opens at its end, scrolls both ways without a gap in few elements, and is searched whole", async ({
  page,
  server,
}) => {
  const id = await server.admin.submit("seq 1 100000");
  await server.admin.yard("wait", id);
  await openDashboard(page, server.admin, `/tasks/${id}`);
  const line = (text: string) => page.locator(".log").getByText(text, { exact: true });
  await expect(line("100000")).toBeInViewport();

  const scrollUntil = async (top: number, isFarEnough: (lines: string[]) => boolean) => {
    await expect(async () => {
      await page.locator(".log").evaluate((log, top) => log.scrollTo({ top }), top);
      expect(isFarEnough(await logLines(page))).toBe(true);
    }).toPass({ intervals: [100], timeout: 60_000 });
    const lines = await logLines(page);
    expect(lines).toEqual(numbers(Number(lines[0]), Number(lines.at(-1))));
    expect(lines.length).toBeLessThanOrEqual(1500);
  };
  await page.locator(".log").evaluate((log) => log.scrollTo({ top: 0 }));
  await expect(line("99001")).toBeAttached();
  await expect(line("99501")).toBeInViewport();
  await scrollUntil(0, (lines) => Number(lines[0]) < 97_000);
  await scrollUntil(1e9, (lines) => lines.at(-1) === "100000");

  await page.getByLabel("Search").fill("54321");
  await page.getByRole("button", { name: "54321" }).click();
  await expect(line("54321")).toBeInViewport();
  await page.getByRole("button", { name: "To the start" }).click();
  await expect(line("1")).toBeInViewport();
});

test("a log shows colours, the last state of a progress bar, and one replica at a time", async ({ page, server }) => {
  const script = String.raw`printf '\033[31mred\033[0m %s\n' $YARD_RANK; printf '10%%\r50%%'; sleep 0.5; printf '\r100%%\r\n'; echo 'YARD_REPORT {"step": 1, "metrics": {"a": 1}}'`;
  const id = await server.admin.submit(script, "--nodes", "2");
  await openDashboard(page, server.admin, `/tasks/${id}`);
  await expect(page.locator(".ansi-red")).toHaveCount(2);

  await page.getByLabel("Replica").selectOption({ index: 2 });
  await expect.poll(() => logLines(page)).toEqual(["red 1", "100%"]);
  await page.getByLabel("Show reports").check();
  await expect(page.getByText("YARD_REPORT")).toBeVisible();
});
