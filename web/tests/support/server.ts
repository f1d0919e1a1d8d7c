// Runs `yard serve` as a child process, and runs `yard` commands against that server.

import { type ChildProcessWithoutNullStreams, execFile, spawn } from "node:child_process";
import { once } from "node:events";
import { existsSync, mkdtempSync, openSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { createServer } from "node:net";
import { homedir, tmpdir } from "node:os";
import { join, resolve } from "node:path";
import { promisify } from "node:util";
import { expect } from "@playwright/test";

export const REPOSITORY = resolve(import.meta.dirname, "../../..");
const BINARY_FOLDER =
  process.env.YARD_BINARY_FOLDER ?? resolve(REPOSITORY, process.env.CARGO_TARGET_DIR ?? "target", "debug");

/** A confined task cannot run a program from the real home folder, such as a version manager's `python3`. */
const SYSTEM_PATH = process.env.PATH?.split(":").filter((folder) => !folder.startsWith(homedir()));

/**
 * Returns a free port below the range that the system hands out, so that the port stays free while a server restarts.
 */
export async function freePort(): Promise<number> {
  for (;;) {
    const port = 20_000 + Math.floor(Math.random() * 10_000);
    const listener = createServer().listen(port, "127.0.0.1");
    const isFree = await once(listener, "listening").then(
      () => true,
      () => false,
    );
    await new Promise((resolve) => listener.close(resolve));
    if (isFree) return port;
  }
}

/** A command that is still running, with what it has printed so far. */
export class RunningCommand {
  output = "";
  readonly exit: Promise<unknown[]>;

  constructor(readonly process: ChildProcessWithoutNullStreams) {
    for (const stream of [process.stdout, process.stderr]) stream.on("data", (data) => (this.output += String(data)));
    this.exit = once(process, "close");
  }

  /** Waits until the output matches, and returns the match. */
  async waitFor(pattern: RegExp): Promise<string> {
    await expect.poll(() => this.output).toMatch(pattern);
    return pattern.exec(this.output)?.[0] ?? "";
  }
}

/** Someone who runs `yard` in a home folder of their own, with a token or with a saved login. */
export class Shell {
  readonly env: NodeJS.ProcessEnv;
  private commands: RunningCommand[] = [];

  constructor(
    readonly home: string,
    settings: NodeJS.ProcessEnv,
  ) {
    this.env = {
      PATH: `${BINARY_FOLDER}:${SYSTEM_PATH?.join(":")}`,
      HOME: home,
      KUBECONFIG: process.env.KUBECONFIG,
      ...settings,
    };
  }

  /** Runs a program, which must succeed, and returns its output. */
  async run(program: string, ...args: string[]): Promise<string> {
    const running = promisify(execFile)(program, args, { env: this.env, cwd: this.home, maxBuffer: 1 << 28 });
    running.child.stdin?.end();
    return (await running).stdout.trim();
  }

  yard(...args: string[]): Promise<string> {
    return this.run("yard", ...args);
  }

  /** Submits a job that runs a script, and returns the job's id. */
  submit(script: string, ...flags: string[]): Promise<string> {
    return this.yard("run", "--detach", ...flags, "--", "sh", "-c", script);
  }

  start(...args: string[]): RunningCommand {
    const command = new RunningCommand(spawn("yard", args, { env: this.env, cwd: this.home }));
    this.commands.push(command);
    return command;
  }

  stopCommands(): void {
    this.commands.forEach((command) => command.process.kill());
  }
}

export class Server {
  readonly folder = mkdtempSync(join(tmpdir(), "yard-web-"));
  readonly url: string;
  /** The configuration, which is written to a file at each start. */
  config: Record<string, unknown> = { data_dir: "data", local: { gpus: 16 }, tasks: { retry_backoff: "10ms" } };
  admin!: Shell;
  private shells: Shell[] = [];
  private process?: ReturnType<typeof spawn>;

  constructor(readonly port: number) {
    this.url = `http://127.0.0.1:${port}`;
  }

  newShell(settings: NodeJS.ProcessEnv = {}): Shell {
    const shell = new Shell(mkdtempSync(join(this.folder, "home-")), settings);
    this.shells.push(shell);
    return shell;
  }

  async start(): Promise<void> {
    writeFileSync(join(this.folder, "config.json"), JSON.stringify(this.config));
    const args = ["serve", "--config", join(this.folder, "config.json"), "--listen", `127.0.0.1:${this.port}`];
    const log = join(this.folder, "server.log");
    const server = spawn("yard", args, { env: this.newShell().env, stdio: ["ignore", "pipe", openSync(log, "a")] });
    this.process = server;
    await Promise.race([once(server.stdout!, "data"), once(server, "exit")]);
    if (server.exitCode !== null) throw new Error(readFileSync(log, "utf8"));
    this.admin = this.shellWithToken(readFileSync(join(this.folder, "data/admin.token"), "utf8").trim());
  }

  async crash(): Promise<void> {
    this.process?.kill("SIGKILL");
    if (this.process) await once(this.process, "exit");
    this.process = undefined;
  }

  shellWithToken(token: string): Shell {
    return this.newShell({ YARD_ADDRESS: this.url, YARD_TOKEN: token });
  }

  async shellOf(user: string): Promise<Shell> {
    return this.shellWithToken(await this.admin.yard("token", "create", "--user", user));
  }

  /** Creates a user of the virtual cluster `default`. */
  async addMember(user: string): Promise<Shell> {
    await this.admin.yard("user", "create", user);
    await this.admin.yard("acl", "grant", "user", "--user", user, "--vc", "default");
    return this.shellOf(user);
  }

  /** Stops the server and removes its folder. No task may be running. */
  async discard(): Promise<void> {
    await this.crash();
    rmSync(this.folder, { recursive: true, force: true });
  }

  /** Kills every task, because tasks outlive their server. Then stops the server, and removes its folder. */
  async remove(): Promise<void> {
    this.shells.forEach((shell) => shell.stopCommands());
    if (!existsSync(this.folder)) return;
    if (!this.process) await this.start();
    const listIds = async (states: string) =>
      (await this.admin.yard("list", "--all", "--state", states, "--limit", "1000", "-q")).split("\n").filter(Boolean);
    await expect(async () => {
      const active = await listIds("queued,starting,running,stopping");
      if (active.length > 0) await this.admin.yard("kill", ...active);
      expect(active).toEqual([]);
    }).toPass({ timeout: 90_000 });
    await this.discard();
  }
}
