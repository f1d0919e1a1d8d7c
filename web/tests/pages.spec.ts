// Visits every page of a server that the example has filled, in both themes and at a phone's width. With
// YARD_SCREENSHOTS set to a folder, the test also saves a picture of each page there.

import { join } from "node:path";
import { type Page, expect } from "@playwright/test";
import { expectAccessible, openDashboard, test } from "./support/fixtures";
import { REPOSITORY } from "./support/server";

async function saveScreenshot(page: Page, name: string): Promise<void> {
  if (process.env.YARD_SCREENSHOTS) await page.screenshot({ path: join(process.env.YARD_SCREENSHOTS, `${name}.png`) });
}

async function checkPage(page: Page, name: string): Promise<void> {
  for (const colorScheme of ["dark", "light"] as const) {
    await page.emulateMedia({ colorScheme });
    await expectAccessible(page);
    await saveScreenshot(page, `${name}-${colorScheme}`);
  }
  const laptop = page.viewportSize()!;
  await page.setViewportSize({ width: 390, height: 800 });
  await expect.poll(() => page.evaluate(() => document.documentElement.scrollWidth), name).toBe(390);
  await saveScreenshot(page, `${name}-phone`);
  await page.setViewportSize(laptop);
}

test("every page shows the example's data, passes axe in both themes, and fits a phone", async ({ page, server }) => {
  test.setTimeout(600_000);
  await page.goto(server.url);
  await expect(page.getByLabel("Token", { exact: true })).toBeVisible();
  await checkPage(page, "sign-in");

  await server.admin.run(join(REPOSITORY, "examples/dashboard/fill"), join(server.folder, "homes"));
  const ana = await server.shellOf("ana");
  const compared = await ana.yard("list", "--name", "spirals-", "--state", "succeeded,running", "-q");
  const visit = async (pages: [name: string, path: string, text: string][]) => {
    for (const [name, path, text] of pages) {
      await page.goto(server.url + path);
      await expect(page.locator("main")).toContainText(text);
      await checkPage(page, name);
    }
  };

  await openDashboard(page, ana);
  await visit([
    ["home", "/", "spirals-long"],
    ["tasks", "/tasks?owner=*", "asr-finetune"],
    ["log", "/tasks/spirals-long", "accuracy"],
    ["log-search", "/tasks/spirals-typo?search=error", "The text is in 2 lines"],
    ["curves", "/tasks/spirals-long/metrics", "at step"],
    ["timeline", "/tasks/spirals-typo/timeline", "Attempt 2"],
    ["health", "/tasks/spirals-long/health", "Goodput"],
    ["checkpoints", "/tasks/spirals-baseline/checkpoints", "epoch-60.json"],
    ["files", "/tasks/spirals-baseline/files", "train.py"],
    ["terminal", "/tasks/spirals-long/terminal", "/code"],
    ["spec", "/tasks/spirals-long/spec", "max_run_time"],
    ["sharing", "/tasks/spirals-long/sharing", "shared with nobody"],
    ["waiting", "/tasks/evaluate-long", "The task has written nothing"],
    ["missing-task", "/tasks/ffffffff", "ffffffff"],
    ["sweeps", "/sweeps", "stopped early"],
    ["sweep", "/sweeps/tune-spirals", "at step 60"],
    ["compare", `/compare?ids=${compared.replaceAll("\n", ",")}`, "at step 60"],
    ["start", "/start", "start"],
    ["cluster", "/cluster?period=hour", "asr-multilingual"],
    ["account", "/account", "This browser"],
  ]);

  await page.getByRole("button", { name: "Sign out" }).click();
  await expect(page.getByLabel("Token", { exact: true })).toBeVisible();
  await openDashboard(page, server.admin);
  await visit([
    ["first-job", "/", "Run your first job"],
    ["approvals", "/admin", "detector-xl"],
    ["teams", "/admin/teams", "speech"],
    ["members", "/admin/members?team=vision", "vision-researchers"],
    ["storages", "/admin/storages", "Home folders"],
    ["users", "/admin/users?user=ben", "for the example"],
    ["groups", "/admin/groups", "ben, cy"],
    ["audit", "/admin/audit", "FinishSignIn"],
  ]);
  await page.goto(`${server.url}/admin/teams`);
  await page.getByRole("button", { name: "Edit" }).last().click();
  await checkPage(page, "dialog");
});
