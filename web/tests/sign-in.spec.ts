// Tests signing in with a real provider, and what keeps other pages away from a session.

import { expect } from "@playwright/test";
import { clickAndConfirm, openDashboard, test } from "./support/fixtures";
import {
  CLOCK_LEEWAY_SECONDS,
  TOKEN_SECONDS,
  logInWithBrowser,
  signInAtProvider,
  signInToDashboard,
} from "./support/provider";
import { freePort } from "./support/server";

const RENEWAL_TIMEOUT = { timeout: (TOKEN_SECONDS + CLOCK_LEEWAY_SECONDS + 30) * 1000 };

test("a session follows the provider's groups, outlasts a restart, and ends when the provider deletes the user", async ({
  page,
  provider,
  newServer: server,
}) => {
  test.setTimeout(3 * RENEWAL_TIMEOUT.timeout);
  provider.users.set("ana", { groups: [] });
  await server.start();
  await server.admin.yard("acl", "grant", "user", "--group", "oidc:corp:vision", "--vc", "default");
  await signInToDashboard(page, server, "ana", "/?from=a-link");
  await expect(page).toHaveURL(`${server.url}/?from=a-link`);
  await expect(page.getByText("You belong to no team yet")).toBeVisible();
  const [cookie] = await page.context().cookies(server.url);
  expect(cookie).toMatchObject({ httpOnly: true, sameSite: "Strict" });

  await server.crash();
  await server.start();
  provider.users.set("ana", { groups: ["vision"] });
  await expect(page.getByText("Run your first job")).toBeVisible(RENEWAL_TIMEOUT);

  provider.users.delete("ana");
  await expect(page.getByRole("button", { name: "Sign in with corp" })).toBeVisible(RENEWAL_TIMEOUT);
  expect(await server.admin.yard("audit")).toMatch(/EndSession.*invalid_grant/);
});

test("a login stops working while the provider is down for long, and works again afterwards", async ({
  page,
  provider,
  newServer: server,
}) => {
  test.setTimeout(3 * RENEWAL_TIMEOUT.timeout);
  provider.users.set("ana", {});
  await server.start();
  const ana = await logInWithBrowser(page, server, "ana");
  const whoami = () => ana.yard("whoami").catch(String);

  provider.isDown = true;
  expect(await whoami()).toContain("oidc:corp:ana");
  await expect.poll(whoami, RENEWAL_TIMEOUT).toContain("out of reach");
  provider.isDown = false;
  await expect.poll(whoami).toContain("oidc:corp:ana");
});

test("without a browser, yard login uses the device flow, says that groups are missing, and yard logout ends the session", async ({
  page,
  provider,
  newServer: server,
}) => {
  provider.users.set("ana", { hasgroups: true });
  await server.start();
  const ana = server.newShell();
  const login = ana.start("login", server.url);
  login.process.stdin.end();
  await page.goto(await login.waitFor(/http:\S+(?=\n)/));
  await page.getByRole("button", { name: "Continue" }).click();
  await signInAtProvider(page, "ana");
  await login.waitFor(/Logged in to \S+ as oidc:corp:ana/);
  expect(login.output).toContain("too many groups");

  const sessions = () => server.admin.yard("token", "list", "--user", "oidc:corp:ana");
  expect(await sessions()).toContain("yard login");
  await ana.yard("logout");
  expect(await sessions()).not.toContain("yard login");
});

test("a token signs in, and a session can be revoked from another browser", async ({ page, server, newProfile }) => {
  const ana = await server.addMember("ana");
  await page.goto(`${server.url}/tasks`);
  await page.getByLabel("Token", { exact: true }).fill("yard_wrong");
  await page.keyboard.press("Enter");
  await expect(page.getByRole("alert")).toContainText("does not know that token");
  await page.getByLabel("Token", { exact: true }).fill(` ${ana.env.YARD_TOKEN} `);
  await page.keyboard.press("Enter");
  await expect(page.getByRole("heading", { name: "Tasks" })).toBeVisible();

  const other = await newProfile();
  await openDashboard(other, ana, "/account");
  await other.getByRole("row").filter({ hasText: "dashboard", hasNotText: "This browser" }).getByRole("button").click();
  await other.getByRole("dialog").getByRole("button", { name: "Revoke" }).click();
  await expect(page.getByLabel("Token", { exact: true })).toBeVisible();

  await other.getByRole("button", { name: "Sign out" }).click();
  await expect(other.getByLabel("Token", { exact: true })).toBeVisible();
});

test("a task's page can neither read, use nor replace the dashboard's session", async ({ page, server }) => {
  const ana = await server.addMember("ana");
  const port = await freePort();
  const id = await server.admin.submit(
    `exec python3 -m http.server --bind 127.0.0.1 ${port}`,
    "--set",
    `ports=[{name: web, port: ${port}}]`,
  );
  await openDashboard(page, ana);
  const [cookie] = await page.context().cookies(server.url);
  const adminLink = await server.admin.yard("dashboard");

  // Another port of the dashboard's own host is the worst case, because the browser sends the cookie there too.
  const taskPage = await page.context().newPage();
  await expect(() => taskPage.goto(`http://127.0.0.1:${port}/`)).toPass();
  const outcome = await taskPage.evaluate(
    async ({ url, cookieName }) => {
      const socket = new WebSocket(`${url.replace("http", "ws")}/stream/marshalyard.v1.IdentityService/WhoAmI`);
      socket.onopen = () => socket.send(`Session ${"0".repeat(64)}`);
      const status = await new Promise((resolve) => (socket.onmessage = (event) => resolve(event.data)));
      const readable = document.cookie + JSON.stringify(localStorage);
      document.cookie = `${cookieName}=from-a-task; path=/marshalyard.v1.IdentityService`;
      return { status, readable };
    },
    { url: server.url, cookieName: cookie?.name },
  );
  expect(outcome).toEqual({ readable: "{}", status: expect.stringContaining('"code":16') as unknown });

  await taskPage.evaluate((link) => location.assign(link), adminLink);
  await expect(taskPage.getByText("Go on only if you have just run")).toBeVisible();
  await page.reload();
  await expect(page.getByRole("link", { name: "ana", exact: true })).toBeVisible();

  // A link that no page started, such as one in an email, does not replace another user's session unasked either.
  await page.goto(adminLink);
  await expect(page.getByRole("alert")).toContainText("signed in as ana");
  await page.getByRole("button", { name: "Sign in with this link" }).click();
  await expect(page.getByRole("link", { name: "admin", exact: true })).toBeVisible();
  await page.goto(`${server.url}/tasks/${id}`);
  const [endpointPage] = await Promise.all([
    page.context().waitForEvent("page"),
    page.getByRole("button", { name: "Open web" }).click(),
  ]);
  await expect(endpointPage.getByText("Directory listing")).toBeVisible();
  expect(await endpointPage.evaluate(() => opener as unknown)).toBeNull();
  await clickAndConfirm(page, "Kill");
});
