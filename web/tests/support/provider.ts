// Runs a real OpenID Connect provider, which replaces a refresh token each time that the token is used.

import { generateKeyPairSync } from "node:crypto";
import { once } from "node:events";
import type { Server as HttpServer } from "node:http";
import { type Page, expect } from "@playwright/test";
import OidcProvider from "oidc-provider";
import { type Server, type Shell, freePort } from "./server";

/** How long the provider's tokens last. CI shortens the minute, so that several lifetimes pass quickly. */
export const TOKEN_SECONDS = Number(process.env.YARD_TEST_TOKEN_SECONDS ?? 60);
/** The server accepts a token for this long after its expiry, because clocks may differ. */
export const CLOCK_LEEWAY_SECONDS = 30;

export class Provider {
  /** The claims of each user, apart from `sub`. Removing an entry deletes the user. */
  readonly users = new Map<string, Record<string, unknown>>();
  /** How often each user's sessions have been renewed. */
  readonly renewals = new Map<string, number>();
  isDown = false;
  private listener?: HttpServer;

  /** Starts the provider, and adds it to the configuration of `server`, which must not have started yet. */
  async start(server: Server): Promise<void> {
    const port = await freePort();
    const issuer = `http://localhost:${port}`;
    const loopbackUri = `http://localhost:${await freePort()}/sign-in`;
    const key = generateKeyPairSync("rsa", { modulusLength: 2048 }).privateKey.export({ format: "jwk" });
    const provider = new OidcProvider(issuer, {
      clients: [
        {
          client_id: "marshalyard",
          token_endpoint_auth_method: "none",
          grant_types: ["authorization_code", "refresh_token", "urn:ietf:params:oauth:grant-type:device_code"],
          redirect_uris: [`${server.url}/sign-in/callback`, loopbackUri],
        },
      ],
      jwks: { keys: [key] },
      cookies: { keys: ["only for tests"] },
      claims: { openid: ["sub", "groups", "hasgroups"], profile: ["name"], email: ["email"] },
      conformIdTokenClaims: false,
      features: { deviceFlow: { enabled: true } },
      rotateRefreshToken: true,
      ttl: {
        IdToken: TOKEN_SECONDS,
        AccessToken: TOKEN_SECONDS,
        RefreshToken: 3600,
        Session: 3600,
        Grant: 3600,
        Interaction: 600,
        DeviceCode: 600,
      },
      findAccount: (_context, sub) => {
        const claims = this.users.get(sub);
        return claims && { accountId: sub, claims: () => ({ ...claims, sub }) };
      },
    });
    provider.on("refresh_token.consumed", ({ accountId }) =>
      this.renewals.set(accountId, (this.renewals.get(accountId) ?? 0) + 1),
    );
    provider.use(async (context, next) => {
      if (this.isDown) context.status = 503;
      else await next();
    });
    this.listener = provider.listen(port, "127.0.0.1");
    await once(this.listener, "listening");

    const signIn = { loopback_redirect_uri: loopbackUri, parameters: { prompt: "consent" } };
    server.config.identity = { oidc: [{ name: "corp", issuer, audience: "marshalyard", sign_in: signIn }] };
  }

  stop(): void {
    this.listener?.closeAllConnections();
    this.listener?.close();
  }
}

/** Fills in the provider's pages, at which `page` is. */
export async function signInAtProvider(page: Page, user: string): Promise<void> {
  await page.locator("[name=login]").fill(user);
  await page.locator("[name=password]").fill("any");
  await page.getByRole("button", { name: "Sign-in" }).click();
  await page.getByRole("button", { name: "Continue" }).click();
}

export async function signInToDashboard(page: Page, server: Server, user: string, path = "/"): Promise<void> {
  await page.goto(server.url + path);
  await page.getByRole("button", { name: "Sign in with corp" }).click();
  await signInAtProvider(page, user);
  await expect(page.getByRole("link", { name: `oidc:corp:${user}` })).toBeVisible();
}

/** Runs `yard login` with the authorization code flow, and returns a shell that has the saved login. */
export async function logInWithBrowser(page: Page, server: Server, user: string): Promise<Shell> {
  const shell = server.newShell();
  const login = shell.start("login", server.url, "--browser");
  await page.goto(await login.waitFor(/http:\S+(?=\n)/));
  await signInAtProvider(page, user);
  await login.waitFor(/Logged in/);
  await login.exit;
  return shell;
}
