// Gives each test a server of its own, and fails any test whose pages break the Content-Security-Policy or throw.

import AxeBuilder from "@axe-core/playwright";
import { type Page, test as base, expect } from "@playwright/test";
import { Provider } from "./provider";
import { Server, type Shell, freePort } from "./server";

interface Fixtures {
  /** A server that has not started yet, so that the test can still change its configuration. */
  newServer: Server;
  server: Server;
  /** A provider that `newServer` is configured for. */
  provider: Provider;
  /** Opens a page in a browser profile that shares nothing with the other pages. */
  newProfile: () => Promise<Page>;
}

export const test = base.extend<Fixtures>({
  async newServer({}, provide) {
    const server = new Server(await freePort());
    await provide(server);
    await server.remove();
  },
  async server({ newServer }, provide) {
    await newServer.start();
    await provide(newServer);
  },
  async provider({ newServer }, provide) {
    const provider = new Provider();
    await provider.start(newServer);
    await provide(provider);
    provider.stop();
  },
  async page({ page, newServer }, provide) {
    const faults: string[] = [];
    const record = (text: string) => page.url().startsWith(newServer.url) && faults.push(text);
    page.on("pageerror", (error) => record(error.stack ?? error.message));
    page.on("console", (message) => /Content.Security.Policy/.test(message.text()) && record(message.text()));
    page.on(
      "request",
      (request) =>
        request.isNavigationRequest() ||
        request.url().includes(newServer.url) ||
        !request.frame().url().startsWith(newServer.url) ||
        record(request.url()),
    );
    await provide(page);
    expect(faults).toEqual([]);
  },
  async newProfile({ browser }, provide) {
    const pages: Page[] = [];
    await provide(async () => {
      const page = await (await browser.newContext()).newPage();
      pages.push(page);
      return page;
    });
    await Promise.all(pages.map((page) => page.context().close()));
  },
});

/** Signs in with the link that `yard dashboard` prints, and then goes to `path`. */
export async function openDashboard(page: Page, shell: Shell, path = "/"): Promise<void> {
  const link = await shell.yard("dashboard");
  await page.goto(link);
  await expect(page.getByRole("heading", { name: "Home" })).toBeVisible();
  if (path !== "/") await page.goto(new URL(path, link).href);
}

/** Waits until the page has loaded its data, and checks it with axe. */
export async function expectAccessible(page: Page): Promise<void> {
  await expect(page.getByRole("heading", { level: 1 })).toBeVisible();
  await expect(page.getByText("Loading…")).toHaveCount(0);
  const { violations } = await new AxeBuilder({ page }).analyze();
  expect(
    violations.flatMap(({ id, nodes }) =>
      nodes.map((node) => `${page.url()} ${id}: ${node.html} ${node.failureSummary}`),
    ),
  ).toEqual([]);
}

/** Clicks a button, and then the button of the same name in the dialog that asks first. */
export async function clickAndConfirm(page: Page, name: string): Promise<void> {
  await page.getByRole("button", { name, exact: true }).click();
  await page.getByRole("dialog").getByRole("button", { name, exact: true }).click();
}
