// Runs the migrations of @convex-dev/migrations in batches that size themselves.
//
//   npx convex run carpool:run '{"names": ["migrations:addPriority"]}'
//   npx convex run carpool:status '{"name": "migrations:addPriority"}'
//   npx convex run carpool:cancel '{"name": "migrations:addPriority"}'
//
// This file belongs at the top of the functions folder, under this name. Keep every function in it
// internal: a public one would let anybody run or reset a migration.

import type { MigrationStatus } from "@convex-dev/migrations";
import {
  createFunctionHandle,
  type FunctionHandle,
  type GenericTableInfo,
  makeFunctionReference,
  type OrderedQuery,
  type PaginationOptions,
  type QueryInitializer,
} from "convex/server";
import { ConvexError, type GenericId, type ObjectType, v } from "convex/values";
import { components } from "./_generated/api.js";
import {
  type ActionCtx,
  internalAction,
  internalMutation,
  internalQuery,
  type MutationCtx,
  type QueryCtx,
} from "./_generated/server.js";

const component = components.migrations;

const VERSION = 2;
const FIRST_SIZE = 100;
const MOST_LISTED = 1000;
const SECOND = 1000;
const MINUTE = 60 * SECOND;

type Ctx = QueryCtx | MutationCtx;
type Metrics = Record<string, { used: number; remaining: number }>;

// The commands

/** Starts migrations, which then run in order. Finished ones are skipped, and others resume. */
export const run = internalMutation({
  args: {
    names: v.array(v.string()),
    reset: v.optional(v.boolean()),
    dryRun: v.optional(v.boolean()),
    batchSize: v.optional(v.number()),
  },
  handler: async (ctx, { names, reset, dryRun, batchSize }): Promise<string> => {
    if (names.length === 0) {
      throw new ConvexError('names is empty. Give at least one, such as "migrations:addPriority".');
    }
    if (batchSize !== undefined && !(Number.isSafeInteger(batchSize) && batchSize >= 1)) {
      throw new ConvexError(`batchSize must be a whole number of 1 or more, not ${batchSize}.`);
    }
    const { name: deployment } = await ctx.meta.getDeploymentMetadata();
    const runs = await liveRuns(ctx);
    const todo: MigrationStatus[] = [];
    for (const name of new Set(names.map(storedName))) {
      const record = await knownRecord(ctx, name);
      if (!dryRun && isTaken(record, runs)) {
        return `${name} is already running on ${deployment}, so nothing was started.`;
      }
      if (reset || !record.isDone) {
        await checkIsMigration(ctx, name);
        todo.push(record);
      }
    }
    if (todo.length === 0) {
      return `Already done on ${deployment}. To start over, pass "reset": true.`;
    }
    if (dryRun) {
      const tried = [];
      for (const [index, { name, cursor }] of todo.entries()) {
        const from = reset ? null : (cursor ?? null);
        const count = await tryBatch(ctx, name, from, batchSize ?? FIRST_SIZE, todo.length - index);
        tried.push(`${count} documents of ${name}`);
      }
      return `The dry run on ${deployment} rolled back ${tried.join(", and ")}.`;
    }
    for (const { name, latestStart } of todo) {
      if (reset && latestStart) await amend(ctx, name, "keep", null);
    }
    // Runs share the write rate, so the others must start again with less of it.
    for (const other of runs) {
      await cancelJobs(ctx, other.worker, other.watchdog);
      await replaceRun(ctx, other, await schedule(ctx, other));
    }
    const series = todo.map(({ name }) => name);
    await replaceRun(ctx, undefined, await schedule(ctx, { names: series, fixed: batchSize }));
    return `Started ${series.join(", ")} on ${deployment}. Follow it with carpool:status.`;
  },
});

/** Where a migration stands. With no name, all that have started, oldest first. */
export const status = internalQuery({
  args: { name: v.optional(v.string()) },
  handler: (ctx, { name }): Promise<Status | Status[]> =>
    unredacted(async () => {
      const runs = await liveRuns(ctx);
      if (name !== undefined) return statusOf(await knownRecord(ctx, name), runs);
      const records: MigrationStatus[] = await ctx.runQuery(component.lib.getStatus, {
        limit: MOST_LISTED + 1,
      });
      const started = records.filter((record) => record.name !== RUNS).slice(-MOST_LISTED);
      for (const next of runs.flatMap((each) => each.names)) {
        if (!started.some((each) => each.name === next)) started.push(await recordOf(ctx, next));
      }
      return started.map((record) => statusOf(record, runs));
    }),
});

/** Stops a migration and those after it in its series, also if the component is running it. */
export const cancel = internalMutation({
  args: { name: v.string() },
  handler: async (ctx, args): Promise<string> => {
    const { name, state } = await knownRecord(ctx, args.name);
    const { name: deployment } = await ctx.meta.getDeploymentMetadata();
    const live = (await liveRuns(ctx)).find((each) => each.names.includes(name));
    if (state === "inProgress") {
      await ctx.runMutation(component.lib.cancel, { name });
    } else if (live === undefined) {
      return `${name} is not running inside ${deployment}, so nothing was cancelled.`;
    }
    const cancelled = live?.names.splice(live.names.indexOf(name)) ?? [name];
    if (live?.names.length === 0) await cancelJobs(ctx, live.worker, live.watchdog);
    if (live) await replaceRun(ctx, live, live.names.length ? live : undefined);
    return `Cancelled ${cancelled.join(", ")} on ${deployment}. Run again to resume.`;
  },
});

type Status = ReturnType<typeof statusOf>;

function statusOf(record: MigrationStatus, runs: Run[]) {
  const { name, processed, isDone, cursor, latestStart, latestEnd } = record;
  const state = stateOf(record, runs);
  // Past a limit on reads, the component cannot write its own record either.
  const unrecorded = "A batch that the component scheduled has failed. The logs say why.";
  const error = state === "failed" ? (record.error ?? unrecorded).replace(THROWN, "") : undefined;
  const canceled = record.state === "canceled" || undefined;
  return { name, state, processed, error, isDone, cursor, latestStart, latestEnd, canceled };
}

function stateOf({ name, isDone, state, latestStart }: MigrationStatus, runs: Run[]) {
  if (isDone) return "done";
  if (state === "inProgress" || runs.some((each) => each.names[0] === name)) return "running";
  if (runs.some((each) => each.names.includes(name))) return "waiting";
  if (state === "failed") return "failed";
  return latestStart ? "stopped" : "notStarted";
}

// Migrations and their records

/** The name as the component stores it. Under any other, a migration would run a second time. */
function storedName(given: string): string {
  const name = given
    .trim()
    .replace(/^(?:api|internal)\.([\w.]+)\.(\w+)$/, (_, path: string, exported: string) => {
      return `${path.replace(/\./g, "/")}:${exported}`;
    });
  const form = /^(?:\.\/)?((?:\w[\w.-]*\/)*\w[\w.-]*?)(?:\.[jt]sx?)?(?::([\w$]+))?$/;
  const [, module, exported = "default"] = (name.length <= 255 && form.exec(name)) || [];
  if (module === undefined) {
    throw new ConvexError(
      "A migration is named by its file and its export, such as migrations:addPriority.",
    );
  }
  return exported === "default" ? module : `${module}:${exported}`;
}

async function recordOf(ctx: Ctx, name: string): Promise<MigrationStatus> {
  return (await ctx.runQuery(component.lib.getStatus, { names: [name] }))[0]!;
}

/** The record of a migration that has started or is deployed. */
async function knownRecord(ctx: Ctx, given: string): Promise<MigrationStatus> {
  const record = await recordOf(ctx, storedName(given));
  if (!record.latestStart || record.name === RUNS) await handleOf(record.name);
  return record;
}

async function handleOf(name: string): Promise<FunctionHandle<"mutation">> {
  try {
    return await createFunctionHandle(makeFunctionReference<"mutation">(name));
  } catch {
    throw new ConvexError(
      `There is no function ${name}. Deploy it, or check the name: migrations:addPriority is ` +
        "the export addPriority of convex/migrations.ts.",
    );
  }
}

/** A migration refuses a batch with no cursor before it reads. Throwing undoes any other call. */
async function checkIsMigration(ctx: MutationCtx, name: string) {
  const answer = await ctx
    .runMutation(await handleOf(name), { oneBatchOnly: true, dryRun: false })
    .then(() => "It ran with no cursor, and was rolled back.", textOf);
  if (!answer.includes("Cursor must be specified")) {
    throw new ConvexError(`${name} is not a migration made by migrations.define(). ${answer}`);
  }
}

/** Changes a record through the component, by running `keep` or `fail` as a batch of it. */
async function amend(ctx: MutationCtx, name: string, by: "keep" | "fail", cursor?: string | null) {
  await ctx.runMutation(component.lib.migrate, {
    name,
    fnHandle: await handleOf(`carpool:${by}`),
    cursor,
    oneBatchOnly: true,
    dryRun: false,
  });
}

const amendArgs = {
  cursor: v.union(v.string(), v.null()),
  batchSize: v.optional(v.number()),
  dryRun: v.boolean(),
  oneBatchOnly: v.boolean(),
};

/** A batch that leaves the cursor where it was put. */
export const keep = internalMutation({
  args: amendArgs,
  handler: async (_ctx, { cursor }) => ({
    continueCursor: cursor,
    isDone: cursor === NO_RUNS,
    processed: 0,
  }),
});

/** A batch that throws the error of the run that has just failed, for the component to record. */
export const fail = internalMutation({
  args: amendArgs,
  handler: async (ctx): Promise<never> => {
    throw new Error((await savedRuns(ctx)).find((each) => each.error)?.error);
  },
});

// One batch, for the action below and for carpool's Python runner

const MIB = 2 ** 20;
/** What each class of deployment may write in a second, its application's writes included. */
const WRITE_RATES: Record<string, number> = { s16: 4, s256: 8, d1024: 32, d2048: 64 };
/** That rate also counts index entries, which no metric reports. This is about four of them. */
const INDEX_BYTES = 320;
/** A function's error has no code, so its wording is all that there is to go by. */
const OVER_A_LIMIT = /\(limit: \d|Query scanned too|ran out of memory|execution timed out/;
/** What the backend puts around the message of an error that leaves a function. */
const THROWN = /^(Uncaught \w*Error: )+|\n\s+at [^]*$/g;

/** The deployment's metrics, and `writeRate`: our half of what it may write in a second. */
async function metricsOf(ctx: Ctx): Promise<Metrics> {
  const metrics = await ctx.meta.getTransactionMetrics();
  const deployment = await ctx.meta.getDeploymentMetadata();
  const ours = ((WRITE_RATES[deployment.class] ?? WRITE_RATES.s16!) * MIB) / 2;
  const used = metrics.bytesWritten.used + INDEX_BYTES * metrics.documentsWritten.used;
  return { ...metrics, writeRate: { used, remaining: ours - used } };
}

/** Tells the Python runner that this file fits its release, and what a transaction may use. */
export const version = internalQuery({
  args: {},
  handler: async (ctx) => ({ version: VERSION, metrics: await metricsOf(ctx) }),
});

const batchArgs = {
  name: v.string(),
  batchSize: v.number(),
  // Rewinding sets a new `latestStart`, so a request that is repeated rewinds only once.
  rewind: v.optional(v.object({ cursor: v.union(v.string(), v.null()), latestStart: v.number() })),
  // How much of `writeRate` is left in this second.
  room: v.optional(v.number()),
  worker: v.optional(v.id("_scheduled_functions")),
  dryRun: v.boolean(),
};

type Outcome = {
  /** Why no batch was run: another runner has the migration, or this worker was cancelled. */
  refused?: "taken" | "cancelled";
  isDone: boolean;
  scanned: number;
  processed: number;
  metrics: Metrics;
};

/** Runs the next batch, and returns what it used. */
export const batch = internalMutation({
  args: batchArgs,
  handler: async (ctx, args): Promise<Outcome> => {
    const outcome = await unredacted(() => runBatch(ctx, args));
    if (args.dryRun) {
      // Throwing rolls back. The component's own dry run does so before the metrics are read.
      throw new ConvexError({ dryRun: outcome });
    }
    return outcome;
  },
});

async function runBatch(
  ctx: MutationCtx,
  { name, batchSize, rewind, room, worker, dryRun }: ObjectType<typeof batchArgs>,
): Promise<Outcome> {
  const before = await recordOf(ctx, name);
  const rewinds = rewind?.latestStart === before.latestStart;
  const idle = { isDone: before.isDone, scanned: 0, processed: before.processed, metrics: {} };
  if (worker && !(await isActive(ctx, worker))) return { ...idle, refused: "cancelled" };
  if (before.isDone && !rewinds) return idle;
  // A worker's batches do not read the runs, or each change to those would conflict with one.
  if (isTaken(before, worker || dryRun ? [] : await liveRuns(ctx))) {
    return { ...idle, refused: "taken" };
  }
  if (!before.latestStart) await checkIsMigration(ctx, name);
  const after: MigrationStatus = await ctx.runMutation(component.lib.migrate, {
    name,
    fnHandle: await handleOf(name),
    batchSize,
    cursor: rewinds ? rewind.cursor : undefined,
    oneBatchOnly: true,
    dryRun: false,
  });
  if (after.error !== undefined) throw new Error(after.error);
  const restarted = after.latestStart !== before.latestStart;
  const scanned = after.processed - (restarted ? 0 : before.processed);
  const metrics = await metricsOf(ctx);
  if (scanned > 1 && room !== undefined && metrics.writeRate!.used > room) {
    throw new Error(`Too many bytes for carpool's share of this second (limit: ${room}).`);
  }
  return { isDone: after.isDone, scanned, processed: after.processed, metrics };
}

/** Has the component log example changes of the next batch, and changes nothing. */
export const preview = internalMutation({
  args: batchArgs,
  handler: (ctx, { name, batchSize, rewind }): Promise<number> =>
    unredacted(async () => {
      const cursor = (rewind ?? (await recordOf(ctx, name))).cursor ?? null;
      return tryBatch(ctx, name, cursor, batchSize, 1);
    }),
});

/**
 * The component's dry run of one batch, with fewer documents if those do not fit. Returns how many.
 * Reads count even when they are rolled back, so each try gets only a part of what is left.
 */
async function tryBatch(
  ctx: MutationCtx,
  name: string,
  cursor: string | null,
  batchSize: number,
  migrationsLeft: number,
): Promise<number> {
  const metrics = await ctx.meta.getTransactionMetrics();
  const parts = (batchSize > 1 ? 2 : 1) * migrationsLeft;
  const reads = (["bytesRead", "documentsRead", "databaseQueries"] as const).map((metric) => [
    metric,
    Math.floor(metrics[metric].remaining / parts),
  ]);
  const error: unknown = await ctx
    .runMutation(
      await handleOf(name),
      { cursor, batchSize, dryRun: true, oneBatchOnly: true },
      { transactionLimits: Object.fromEntries(reads) },
    )
    .catch((thrown) => thrown);
  if (error instanceof ConvexError && error.data?.kind === "DRY RUN") {
    return error.data.result.processed;
  }
  if (batchSize > 1 && OVER_A_LIMIT.test(textOf(error))) {
    return tryBatch(ctx, name, cursor, batchSize > 10 ? 10 : 1, migrationsLeft);
  }
  throw new ConvexError(`The dry run of ${name} failed: ${textOf(error)}`);
}

/** A production deployment hides the text of every error but a ConvexError's data. */
async function unredacted<T>(work: () => Promise<T>): Promise<T> {
  try {
    return await work();
  } catch (error) {
    throw new ConvexError(messageOf(error));
  }
}

function messageOf(error: unknown): string {
  if (error instanceof ConvexError && typeof error.data === "string") return error.data;
  return error instanceof Error ? error.message : String(error);
}

function textOf(error: unknown): string {
  return messageOf(error).replace(THROWN, "").trim();
}

// Runs

/** A series that the deployment is running. `worker` has the first name, and the others wait. */
type Run = Plan & { id: string; worker: Job; watchdog: Job; error?: string };
type Plan = { names: string[]; fixed?: number; size?: number };
type Job = GenericId<"_scheduled_functions">;

/**
 * The runs are kept as the cursor of this one record of the component's. Scheduled functions have
 * no index to find them by, and a busy application has more than a transaction can read.
 */
const RUNS = "carpool:runs";
const NO_RUNS = '["carpool:runs"]';
const SHIFT = 5 * MINUTE;
const WATCH_EVERY = MINUTE;
/** Longer than Convex lets an action run. */
const OVERDUE = 35 * MINUTE;

async function savedRuns(ctx: Ctx): Promise<Run[]> {
  return JSON.parse((await recordOf(ctx, RUNS)).cursor ?? NO_RUNS).slice(1);
}

/** Without those whose functions were cancelled from outside, as the dashboard can do. */
async function liveRuns(ctx: Ctx): Promise<Run[]> {
  const live = [];
  for (const each of await savedRuns(ctx)) {
    const cancelled = (await jobOf(ctx, each.worker))?.state.kind === "canceled";
    const active = (await isActive(ctx, each.watchdog)) || (await isActive(ctx, each.worker));
    if (active && !cancelled) live.push(each);
  }
  return live;
}

async function replaceRun(ctx: MutationCtx, old: Run | undefined, next: Run | undefined) {
  const others = (await liveRuns(ctx)).filter((each) => each.id !== old?.id);
  await amend(ctx, RUNS, "keep", JSON.stringify([RUNS, ...others, ...(next ? [next] : [])]));
}

function isTaken({ name, state }: MigrationStatus, runs: Run[]): boolean {
  return state === "inProgress" || runs.some((each) => each.names.includes(name));
}

/** Each worker has an `id` of its own, so one that has been replaced can change nothing. */
async function schedule(ctx: MutationCtx, { names, fixed, size }: Plan) {
  const id = `${Date.now()}-${Math.random()}`;
  // After a second, what the last worker wrote no longer counts against the write rate.
  const worker = await ctx.scheduler.runAfter(SECOND, own<"action">("work"), { id });
  const watchdog = await ctx.scheduler.runAfter(WATCH_EVERY, own<"mutation">("watch"), { id });
  return { names, fixed, size, id, worker, watchdog };
}

function own<Type extends "query" | "mutation" | "action">(name: string) {
  return makeFunctionReference<Type>(`carpool:${name}`);
}

async function jobOf(ctx: Ctx, job: Job) {
  // A record that was restored from a backup names functions that are not there.
  const id = ctx.db.system.normalizeId("_scheduled_functions", job);
  return id && ctx.db.system.get("_scheduled_functions", id);
}

async function isActive(ctx: Ctx, job: Job): Promise<boolean> {
  const kind = (await jobOf(ctx, job))?.state.kind;
  return kind === "pending" || kind === "inProgress";
}

/** Never the caller's own: Convex would cancel whatever that schedules afterwards. */
async function cancelJobs(ctx: MutationCtx, ...jobs: Job[]) {
  for (const job of jobs) {
    if (await isActive(ctx, job)) await ctx.scheduler.cancel(job);
  }
}

async function runOf(ctx: Ctx, id: string): Promise<Run | undefined> {
  return (await savedRuns(ctx)).find((each) => each.id === id);
}

/** What a worker is to do, or null if it has been cancelled or replaced. */
export const assignment = internalQuery({
  args: { id: v.string() },
  handler: async (ctx, { id }): Promise<{ run: Run; rate: number } | null> => {
    const run = await runOf(ctx, id);
    const sharing = Math.max((await liveRuns(ctx)).length, 1);
    return run ? { run, rate: (await metricsOf(ctx)).writeRate!.remaining / sharing } : null;
  },
});

const endArgs = {
  isDone: v.optional(v.boolean()),
  size: v.optional(v.number()),
  error: v.optional(v.string()),
};
type End = ObjectType<typeof endArgs>;

/** Ends a worker's shift, and schedules the next unless the series has failed or is done. */
export const handOver = internalMutation({
  args: { id: v.string(), ...endArgs },
  handler: async (ctx, { id, isDone, size, error }): Promise<void> => {
    const run = await runOf(ctx, id);
    if (run === undefined) return;
    if (error !== undefined) {
      await replaceRun(ctx, run, { ...run, error });
      await amend(ctx, run.names[0]!, "fail");
    }
    await cancelJobs(ctx, run.watchdog);
    const names = run.names.slice(isDone ? 1 : 0);
    const goesOn = error === undefined && names.length > 0 && (await isActive(ctx, run.worker));
    const next = goesOn ? await schedule(ctx, { names, fixed: run.fixed, size }) : undefined;
    await replaceRun(ctx, run, next);
  },
});

/** Replaces a worker that has died. Convex never retries an action, but does retry a mutation. */
export const watch = internalMutation({
  args: { id: v.string() },
  handler: async (ctx, { id }): Promise<void> => {
    const run = await runOf(ctx, id);
    if (run === undefined) return;
    const worker = await jobOf(ctx, run.worker);
    if (worker?.state.kind === "canceled") return replaceRun(ctx, run, undefined);
    if ((await isActive(ctx, run.worker)) && Date.now() - worker!.scheduledTime < OVERDUE) {
      const watchdog = await ctx.scheduler.runAfter(WATCH_EVERY, own<"mutation">("watch"), { id });
      return replaceRun(ctx, run, { ...run, watchdog });
    }
    await cancelJobs(ctx, run.worker);
    await replaceRun(ctx, run, await schedule(ctx, run));
  },
});

// The worker

const BUSY = /Too many (writes per second|concurrent requests)/;
/** How often one document is tried again after what may pass, such as a conflict or an outage. */
const MOST_RETRIES = 9;

/** Sends the batches of one migration for a shift, each as a mutation of its own. */
export const work = internalAction({
  args: { id: v.string() },
  handler: async (ctx, { id }): Promise<void> => {
    const given = await ctx.runQuery(own<"query">("assignment"), { id });
    const end = given ? await workShift(ctx, given.run, given.rate) : {};
    await ctx.runMutation(own<"mutation">("handOver"), { id, ...end });
  },
});

async function workShift(ctx: ActionCtx, run: Run, rate: number): Promise<End> {
  const sizer = new Sizer(run.fixed ?? run.size ?? FIRST_SIZE, run.fixed);
  const pacer = new Pacer(rate);
  const until = Date.now() + SHIFT;
  // Convex allows about 15 s in the database and 1 s of JavaScript, and reports neither.
  let timeLimit = 10 * SECOND;
  let [refusals, retries] = [0, 0];
  do {
    const batchSize = sizer.size;
    const room = await pacer.room(batchSize);
    const args = { name: run.names[0], batchSize, room, worker: run.worker, dryRun: false };
    const started = Date.now();
    let outcome: Outcome;
    try {
      outcome = await ctx.runMutation(own<"mutation">("batch"), args);
    } catch (error) {
      // `batch` turns all that it can catch into a ConvexError, and those would happen again.
      const [text, repeats] = [textOf(error), error instanceof ConvexError];
      if (text.includes("timed out")) {
        timeLimit = Math.min(timeLimit, Math.max(Date.now() - started, SECOND));
      }
      if (!repeats && BUSY.test(text)) {
        retries = 0;
        await backOff(refusals++);
      } else if (!sizer.failed()) {
        if (repeats || retries === MOST_RETRIES) return { error: failure(text) };
        await backOff(retries++);
      }
      continue;
    }
    refusals = retries = 0;
    if (outcome.isDone || outcome.refused === "cancelled") return { isDone: outcome.isDone };
    if (outcome.refused === "taken") {
      await sleep(10 * SECOND);
      continue;
    }
    const shares = Object.values(outcome.metrics).map((m) => m.used / (m.used + m.remaining));
    const [written, time] = [outcome.metrics.writeRate!.used, Date.now() - started];
    sizer.succeeded(outcome.scanned, [...shares, written / rate, time / timeLimit]);
    pacer.wrote(written, outcome.scanned);
    // The next worker would count a document's retries from zero, and might never give up.
  } while (Date.now() < until || retries > 0);
  return { size: sizer.size };
}

function failure(text: string): string {
  return (
    `A batch of one document failed: ${text.slice(0, 2000)}\n` +
    'Run it with "dryRun": true to see what that batch logs, such as the id of the document. ' +
    "Once the cause is gone, run it again to resume."
  );
}

function backOff(earlier: number): Promise<void> {
  return sleep(Math.min(125 * 2 ** earlier, 30 * SECOND) * (0.5 + Math.random() / 2));
}

function sleep(milliseconds: number): Promise<void> {
  return new Promise((resolve) => setTimeout(resolve, milliseconds));
}

/** The size of the next batch: the core of the rule of carpool's `BatchSizer`. */
export class Sizer {
  size: number;
  private readonly fixed: number | undefined;
  /** The size stays at `cap` or below until the documents of a failed batch have gone by. */
  private suspects: { left: number; cap: number }[] = [];

  constructor(size: number, fixed?: number) {
    this.size = size;
    this.fixed = fixed;
  }

  /** `shares` holds what the batch used of each limit, as a fraction. */
  succeeded(count: number, shares: number[]) {
    for (const each of this.suspects) each.left -= count;
    this.suspects = this.suspects.filter((each) => each.left > 0);
    if (count === 0) return;
    const highest = this.fixed ? 0 : Math.max(0, ...shares.filter((share) => share > 0));
    // The last factor lifts a result that is whole on paper over its rounding error.
    const fits = highest ? Math.floor(count * (0.5 / highest) * (1 + 1e-13)) : 2 * this.size;
    // A short batch says nothing of a full one, unless it was already too much.
    if (count < this.size && fits >= count) return;
    const caps = this.suspects.map((each) => each.cap);
    this.size = Math.max(1, Math.min(fits, this.fixed ?? 1_000_000, ...caps));
  }

  /** Halves the size. False if it is one already. */
  failed(): boolean {
    if (this.size === 1) return false;
    this.size = Math.floor(this.size / 2);
    this.suspects = [...this.suspects.slice(0, 1), { left: 2 * this.size, cap: this.size }];
    return true;
  }
}

/** Keeps what is written in any one second within `rate` bytes. */
class Pacer {
  private readonly rate: number;
  private recent: { bytes: number; until: number }[] = [];
  private perDocument = Infinity;

  constructor(rate: number) {
    this.rate = rate;
  }

  /** Waits until twice what `size` documents should write would fit, and returns what would. */
  async room(size: number): Promise<number> {
    // Never less than half, which is room for one document of the largest size.
    const wanted = Math.min(Math.max(2 * size * this.perDocument, this.rate / 2), this.rate);
    for (;;) {
      this.recent = this.recent.filter((each) => each.until > Date.now());
      const room = this.recent.reduce((left, each) => left - each.bytes, this.rate);
      if (room >= wanted) return room;
      await sleep(this.recent[0]!.until - Date.now());
    }
  }

  wrote(bytes: number, documents: number) {
    if (documents > 0) this.perDocument = bytes / documents;
    this.recent.push({ bytes, until: Date.now() + SECOND * Math.max(1, bytes / this.rate) });
  }
}

// Ranges

const RANGES_TAG = "carpool:ranges";

type Range<Table extends GenericTableInfo> = (
  q: QueryInitializer<Table>,
) => OrderedQuery<Table>;

/**
 * A `customRange` that finishes several index ranges, in this order.
 *
 * ```ts
 * customRange: ranges(
 *   (q) => q.withIndex("by_status", (i) => i.eq("status", "pending")),
 *   (q) => q.withIndex("by_status", (i) => i.eq("status", "running")),
 * ),
 * ```
 *
 * A document that is in two ranges, or moves into a later one, is met again.
 */
export function ranges<Table extends GenericTableInfo>(
  ...parts: [Range<Table>, ...Range<Table>[]]
): Range<Table> {
  return (q) => {
    // A page stays within one range, so that the next range sees what this one wrote.
    async function paginate({ cursor, numItems }: PaginationOptions) {
      const [index, within] = readCursor(cursor, parts.length);
      const result = await parts[index]!(q).paginate({
        cursor: within,
        numItems,
      });
      const movesOn = result.isDone && index + 1 < parts.length;
      const place = movesOn ? [index + 1, null] : [index, result.continueCursor];
      return {
        page: result.page,
        isDone: result.isDone && !movesOn,
        // An array, because the component changes paginator unless a cursor starts with "[".
        continueCursor: JSON.stringify([RANGES_TAG, parts.length, ...place]),
      };
    }
    // The component calls nothing else on what `customRange` returns.
    return { paginate } as OrderedQuery<Table>;
  };
}

function readCursor(
  cursor: string | null,
  count: number,
): [number, string | null] {
  if (cursor === null) {
    return [0, null];
  }
  if (!cursor.startsWith(`["${RANGES_TAG}",${count},`)) {
    throw new Error(
      "The cursor is not one of these ranges. If they changed after the migration " +
        "started, restore them, or reset the migration.",
    );
  }
  return JSON.parse(cursor).slice(2);
}
