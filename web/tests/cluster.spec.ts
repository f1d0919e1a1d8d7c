// Follows a day's work in a real browser, against a real Kubernetes cluster and a real identity provider.

import { expect } from "@playwright/test";
import { clickAndConfirm, openDashboard, test } from "./support/fixtures";
import { CLOCK_LEEWAY_SECONDS, TOKEN_SECONDS, logInWithBrowser, signInToDashboard } from "./support/provider";
import type { Server } from "./support/server";

const POD_TIMEOUT = { timeout: 180_000 };
const TRAINING_SCRIPT = `for step in $(seq 600); do
  echo "finished step $step"
  echo 'YARD_REPORT {"step": '$step', "metrics": {"loss": '$((1000 / step))'}}'
  sleep 1
done`;

/** Starts the server with a namespace of its own, and with a team in which one user gets two GPUs without approval. */
async function startOnCluster(server: Server, namespace: string): Promise<void> {
  expect(process.env.KUBECONFIG, "KUBECONFIG must name the test cluster; use web/test").toBeTruthy();
  server.config.launcher = "kubernetes";
  server.config.kubernetes = {
    namespace,
    helper_image: "test/busybox:1",
    notebook_image: "test/ml:1",
    tensorboard_image: "test/ml:1",
  };
  await server.start();
  await server.admin.yard("vc", "create", "vision", "--gpus", "3", "--user-gpus", "2");
  await server.admin.yard("acl", "grant", "user", "--group", "oidc:corp:vision", "--vc", "vision");
  await server.admin.yard("acl", "grant", "admin", "--group", "oidc:corp:leads", "--vc", "vision");
}

test("a researcher, an admin and a plain member work for five token lifetimes on one login", async ({
  page,
  provider,
  newServer: server,
  newProfile,
}) => {
  test.setTimeout(600_000 + 6 * TOKEN_SECONDS * 1000);
  provider.users
    .set("ana", { groups: ["vision"] })
    .set("ben", { groups: ["vision"] })
    .set("cy", { groups: ["leads"] });
  const namespace = `yard-web-${server.port}`;
  await startOnCluster(server, namespace);

  const ben = await logInWithBrowser(await newProfile(), server, "ben");
  const loginTime = Date.now();
  const ticker = await ben.submit(
    "n=0; while sleep 1; do n=$((n + 1)); echo tick $n; done",
    "--name",
    "ticker",
    "--set",
    "grace_period=1s",
  );
  const logs = ben.start("logs", "--follow", ticker);
  await expect.poll(() => logs.output, POD_TIMEOUT).toContain("tick 1");
  const ssh = ben.start("ssh", ticker, "--", "cat");
  ssh.process.stdin.write("in the morning\n");
  await ssh.waitFor(/in the morning/);

  await test.step("Ana starts a notebook, and runs a cell", async () => {
    await signInToDashboard(page, server, "ana", "/start");
    await page.getByRole("button", { name: "Start the notebook" }).click();
    const openButton = page.getByRole("button", { name: "Open JupyterLab" });
    await expect(openButton).toBeVisible(POD_TIMEOUT);
    const [lab] = await Promise.all([page.context().waitForEvent("page"), openButton.click()]);
    await lab.locator('.jp-LauncherCard[data-category="Notebook"]').first().click(POD_TIMEOUT);
    await expect(lab.getByText("| Idle")).toBeVisible(POD_TIMEOUT);
    // JupyterLab ignores a run while its kernel is still connecting.
    await expect(async () => {
      await lab.locator(".jp-Cell .cm-content").last().fill("6 * 7");
      await lab.keyboard.press("Shift+Enter");
      await expect(lab.locator(".jp-OutputArea-output").first()).toHaveText("42", { timeout: 10_000 });
    }).toPass(POD_TIMEOUT);
    await lab.close();
    await clickAndConfirm(page, "Kill");
  });

  await test.step("Ana submits a job that must wait, reads why, watches it, enters it and reruns it", async () => {
    const blocker = await ben.submit(
      "exec sleep 600",
      "--gpus",
      "2",
      "--name",
      "bens-secret-work",
      "--set",
      "grace_period=1s",
    );
    await page.goto(`${server.url}/start?kind=job`);
    await page.getByLabel("Name").fill("train");
    await page.getByLabel("Script").fill(TRAINING_SCRIPT);
    await page.getByLabel("GPUs", { exact: true }).fill("2");
    await expect(page.locator(".callout.waiting")).toContainText("quota");
    await page.getByRole("button", { name: "Start the job" }).click();
    await expect(page.getByRole("heading", { name: "train" })).toBeVisible();
    await expect(page.locator(".callout.waiting")).toContainText(/quota.*1 other task/s);

    await ben.yard("kill", blocker);
    await expect(page.getByText("finished step 3", { exact: true })).toBeVisible(POD_TIMEOUT);
    await page.getByRole("link", { name: "Curves" }).click();
    const firstLegend = await page.locator(".legend").textContent();
    await expect(page.locator(".plot canvas")).toBeVisible();
    await expect(page.locator(".legend")).not.toHaveText(firstLegend ?? "");

    await page.getByRole("link", { name: "Terminal" }).click();
    await expect(page.locator(".xterm-rows")).toContainText("#");
    await page.keyboard.type("echo attempt-$YARD_ATTEMPT\n");
    await expect(page.locator(".xterm-rows")).toContainText("attempt-1");
    await clickAndConfirm(page, "Rerun");
    await expect(page.getByText("Rerun of")).toBeVisible();
    await expect(page.locator(".page-header .badge")).toHaveText("Unapproved");
  });

  await test.step("Cy, an admin, approves Ana's rerun, and Ben, a plain member, sees nothing of it", async () => {
    const adminPage = await newProfile();
    await signInToDashboard(adminPage, server, "cy", "/admin");
    await adminPage.getByRole("button", { name: "Approve" }).click();
    await expect(page.locator(".page-header .badge")).toHaveText("Queued");

    const memberPage = await newProfile();
    await signInToDashboard(memberPage, server, "ben", "/tasks?owner=*");
    await expect(memberPage.locator("tbody a")).toHaveText(["bens-secret-work", "ticker"]);
    await memberPage.getByRole("link", { name: "Cluster" }).click();
    await expect(memberPage.getByText("2 × work that you cannot see")).toBeVisible();
    await expect(memberPage.getByText("Only tasks that you cannot see are queued")).toBeVisible();
    await memberPage.goto(page.url());
    await expect(memberPage.getByRole("alert")).toContainText("no task");
    await expect(memberPage.getByRole("link", { name: "Admin" })).toHaveCount(0);
    await memberPage.close();
  });

  await test.step("Ana compares the trials of a sweep", async () => {
    const ana = await logInWithBrowser(await newProfile(), server, "ana");
    const report = `for step in 1 2; do echo 'YARD_REPORT {"step": '$step', "metrics": {"loss": '$((LAYERS * LAYERS % 7))'}}'; done`;
    await ana.submit(report, "--name", "depth", "--set", "matrix.LAYERS=[2, 3, 6]");
    await page.getByRole("link", { name: "Sweeps" }).click();
    await page.getByRole("link", { name: "depth" }).click();
    await expect(page.locator("tbody .badge.succeeded")).toHaveCount(3, POD_TIMEOUT);
    await expect(page.locator("tbody td:last-child")).toHaveText(["1", "2", "4"]);
    await expect(page.locator(".legend li")).toHaveCount(3);
    await expect(page.locator(".chart circle")).toHaveCount(3);
    await page.getByRole("button", { name: "LAYERS" }).click();
    await expect(page.locator("tbody td:last-child")).toHaveText(["4", "2", "1"]);
  });

  await test.step("Ben opens the TensorBoard of his job", async () => {
    await server.admin.yard("storage", "create", "logs", "--vc", "vision", "--url", server.newShell().home);
    const job = await ben.submit(
      "exec sleep 600",
      "--mount",
      "logs:/logs",
      "--log-dir",
      "/logs/run",
      "--set",
      "grace_period=1s",
    );
    await expect
      .poll(() => ben.yard("list", "--kind", "tensorboard", "-o", "json"), POD_TIMEOUT)
      .toMatch(/"ready": ?true/);
    const bensPage = await newProfile();
    await openDashboard(bensPage, ben, `/tasks/${job}`);
    const [tensorboard] = await Promise.all([
      bensPage.context().waitForEvent("page"),
      bensPage.getByRole("button", { name: "TensorBoard" }).click(),
    ]);
    await expect(tensorboard).toHaveTitle("TensorBoard", POD_TIMEOUT);
    await bensPage.context().close();
  });

  await test.step("Ben's log and SSH session outlive five token lifetimes", async () => {
    const seconds = 5 * TOKEN_SECONDS + CLOCK_LEEWAY_SECONDS;
    await expect.poll(() => Date.now() - loginTime, { timeout: (seconds + 10) * 1000 }).toBeGreaterThan(seconds * 1000);
    expect(provider.renewals.get("ben")).toBeGreaterThanOrEqual(5);
    ssh.process.stdin.write("in the evening\n");
    await ssh.waitFor(/in the evening/);

    const earlierLines = logs.output.trim().split("\n");
    expect(earlierLines).toEqual(earlierLines.map((_, index) => `tick ${index + 1}`));
    await logs.waitFor(new RegExp(`tick ${earlierLines.length + 2}\n`));
  });

  await test.step("Ana is deleted at the provider, and loses the dashboard at the next renewal", async () => {
    provider.users.delete("ana");
    await expect(page.getByRole("button", { name: "Sign in with corp" })).toBeVisible({
      timeout: (TOKEN_SECONDS + 20) * 1000,
    });
  });
  await server.admin.run("kubectl", "delete", "namespace", namespace, "--wait=false");
});
