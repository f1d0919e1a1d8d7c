// Tests what people do in the dashboard, by checking the outcome with `yard`.

import { readFileSync } from "node:fs";
import { type Page, expect } from "@playwright/test";
import { clickAndConfirm, openDashboard, test } from "./support/fixtures";

const MARKUP = '<img src=x onerror="document.title=1">';

/** Opens a dialog with the first button of this name, fills in its fields, and submits it with Enter. */
async function fillDialog(page: Page, button: string, values: Record<string, string>): Promise<void> {
  await page.getByRole("button", { name: button, exact: true }).first().click();
  const dialog = page.getByRole("dialog");
  for (const [label, value] of Object.entries(values)) await dialog.getByLabel(label, { exact: true }).fill(value);
  await page.keyboard.press("Enter");
}

test("a task's name, label, log and file names stay text, and a file downloads unchanged", async ({ page, server }) => {
  const fileName = `${MARKUP}${"long".repeat(40)}.html`;
  const flags = ["--name", MARKUP, "--label", `note=${MARKUP}`, "--env", `NAME=${fileName}`];
  const id = await server.admin.submit(`echo "$NAME"; seq 20000 >"$NAME"; sleep 300`, ...flags);
  await openDashboard(page, server.admin, "/tasks");
  await page.getByLabel("Search").fill(id.slice(0, 8));
  await page.reload();
  await page.getByRole("link", { name: MARKUP }).click();
  await expect(page.getByRole("heading", { name: MARKUP })).toBeVisible();
  await expect(page.getByText(`note=${MARKUP}`)).toBeVisible();
  await expect(page.locator(".log")).toContainText(fileName);
  await expect(page.locator("main img")).toHaveCount(0);

  await page.goto(`${server.url}/tasks/${id}/files`);
  const button = page.getByRole("row").filter({ hasText: fileName }).getByRole("button");
  const [download] = await Promise.all([page.waitForEvent("download"), button.click()]);
  expect(readFileSync(await download.path(), "utf8").trim()).toBe(await server.admin.run("seq", "20000"));
  await expect(page.locator("main img")).toHaveCount(0);
});

test("the list keeps its filters in the URL, and several tasks are paused and killed by keyboard", async ({
  page,
  server,
}) => {
  for (const name of ["train-b", "train-a", "evaluate"]) await server.admin.submit("sleep 300", "--name", name);
  await openDashboard(page, server.admin, "/tasks");
  await page.getByLabel("Search").fill("train");
  await page.getByRole("button", { name: "Name", exact: true }).press("Enter");
  await expect(page).toHaveURL(`${server.url}/tasks?search=train&order=name`);
  await page.reload();
  await expect(page.locator("tbody a")).toHaveText(["train-a", "train-b"]);

  await page.getByLabel("Select all").press("Space");
  await clickAndConfirm(page, "Pause");
  await expect(page.locator("tbody .badge")).toHaveText(["Paused", "Paused"]);
  await expect(page.getByRole("button", { name: "Waiting 2" })).toBeVisible();

  // The dialog opens with the focus on Cancel, so Enter alone kills nothing.
  const killButton = page.locator(".page-header").getByRole("button", { name: "Kill" });
  await killButton.press("Enter");
  await expect(page.getByRole("button", { name: "Cancel" })).toBeFocused();
  await page.keyboard.press("Enter");
  await expect(killButton).toBeFocused();
  expect(await server.admin.yard("list", "--state", "killed", "-q")).toBe("");
  await killButton.press("Enter");
  await expect(page.getByRole("button", { name: "Cancel" })).toBeFocused();
  await page.keyboard.press("Tab");
  await page.keyboard.press("Enter");
  await expect(page.locator("tbody .badge")).toHaveText(["Killed", "Killed"]);
  expect(await server.admin.yard("list", "--state", "running")).toContain("evaluate");
});

test("an admin sets up a team, whose new member starts a shell from a template and shares it", async ({
  page,
  server,
  newProfile,
}) => {
  await openDashboard(page, server.admin, "/admin/teams");
  await fillDialog(page, "Create", { Name: "audio", "GPU quota": "four" });
  await expect(page.getByRole("alert")).toContainText('has "four"');
  await page.getByLabel("GPU quota", { exact: true }).fill("4");
  await page.keyboard.press("Enter");
  await expect(page.getByRole("row", { name: "audio 4" })).toBeVisible();

  // An edit changes only its own field, even if another admin has changed another field meanwhile.
  await page.getByRole("button", { name: "Edit" }).first().click();
  await server.admin.yard("vc", "update", "audio", "--set", "maximums.run_time=3d");
  await page.getByLabel("GPU quota", { exact: true }).fill("6");
  await page.keyboard.press("Enter");
  await expect(page.getByRole("row", { name: "audio 6 3d" })).toBeVisible();

  await page.getByRole("link", { name: "Storages" }).click();
  await fillDialog(page, "Add", { Name: "sets", Location: "s3://sets" });
  await expect(page.getByRole("row", { name: "sets audio" })).toBeVisible();
  await page.getByRole("link", { name: "Users and tokens" }).click();
  await fillDialog(page, "Create", { Name: "ana" });
  await page.getByRole("row", { name: /^ana/ }).getByRole("link", { name: "Tokens" }).click();
  await fillDialog(page, "Create a token", { "What it is for": "a laptop" });
  const ana = server.shellWithToken((await page.getByRole("dialog").locator("pre").textContent()) ?? "");
  await page.keyboard.press("Escape");
  await page.getByRole("link", { name: "Members" }).click();
  await fillDialog(page, "Give access", { Name: "ana" });
  await expect(page.getByRole("row", { name: "ana User" })).toBeVisible();

  await ana.yard("template", "put", "two-gpus", "--set", "resources.gpus=2");
  const anasPage = await newProfile();
  await openDashboard(anasPage, ana, "/start?kind=shell");
  await anasPage.getByLabel("Template").selectOption("two-gpus");
  await anasPage.getByLabel("Memory").fill("16GB");
  await expect(anasPage.getByRole("alert")).toContainText(/^Memory: .*16Gi/);
  await anasPage.getByLabel("Memory").clear();
  await anasPage.getByLabel("Variables").fill("GREETING = a=b\n");
  await anasPage.getByRole("button", { name: "Start the shell" }).click();
  await expect(anasPage.locator(".xterm-rows")).toContainText(/[$#]/);
  await anasPage.keyboard.type("echo gpus=$CUDA_VISIBLE_DEVICES $GREETING; exit 3\n");
  await expect(anasPage.locator(".xterm-rows")).toContainText("gpus=0,1 a=b");
  await expect(anasPage.getByText("The shell exited with code 3")).toBeVisible();

  const ben = await server.addMember("ben");
  await anasPage.getByRole("link", { name: "Sharing" }).click();
  await fillDialog(anasPage, "Give access", { Name: "ben" });
  await expect.poll(() => ben.yard("list", "--all")).toContain("ana");
});
