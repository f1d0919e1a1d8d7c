import { defineConfig } from "@playwright/test";

export default defineConfig({
  testDir: "tests",
  timeout: 180_000,
  expect: { timeout: 30_000 },
  workers: 2,
  forbidOnly: true,
  reporter: "list",
  projects: [
    { name: "local", testMatch: "*.spec.ts", testIgnore: "cluster.spec.ts" },
    { name: "cluster", testMatch: "cluster.spec.ts" },
    { name: "benchmark", testMatch: "benchmark.ts" },
  ],
  use: {
    actionTimeout: 30_000,
    viewport: { width: 1360, height: 850 },
    screenshot: "only-on-failure",
    launchOptions: {
      executablePath: process.env.YARD_TEST_BROWSER ?? "/usr/bin/chromium",
      // The provider's pages name a font on the internet, and the tests must stay on this machine.
      args: [
        "--host-resolver-rules=MAP *.localhost 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE localhost, EXCLUDE 127.0.0.1",
        "--no-proxy-server",
      ],
    },
  },
});
