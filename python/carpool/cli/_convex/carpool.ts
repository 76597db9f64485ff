// Lets carpool run the migrations of @convex-dev/migrations, one batch at a time.
//
// Keep every function here internal: a public one would let anybody run or reset a migration.

import type { MigrationStatus } from "@convex-dev/migrations";
import {
  createFunctionHandle,
  type GenericTableInfo,
  makeFunctionReference,
  type OrderedQuery,
  type PaginationOptions,
  type QueryInitializer,
} from "convex/server";
import { ConvexError, type ObjectType, v } from "convex/values";
import { components } from "./_generated/api.js";
import {
  internalMutation,
  internalQuery,
  type MutationCtx,
  type QueryCtx,
} from "./_generated/server.js";

const VERSION = 1;
const MOST_LISTED = 1000;
const RANGES_TAG = "carpool:ranges";

const component = components.migrations;

/** Tells carpool that this file fits its release, and what a transaction may use. */
export const version = internalQuery({
  args: {},
  handler: async (ctx) => ({
    version: VERSION,
    metrics: await ctx.meta.getTransactionMetrics(),
  }),
});

/** The names of the migrations that have started, oldest first. */
export const started = internalQuery({
  args: {},
  handler: (ctx) =>
    unredacted(async () => {
      const statuses: MigrationStatus[] = await ctx.runQuery(
        component.lib.getStatus,
        { limit: MOST_LISTED },
      );
      return statuses.map((each) => each.name);
    }),
});

/** Where a migration stands, and whether its function exists. */
export const status = internalQuery({
  args: { name: v.string() },
  handler: (ctx, { name }) =>
    unredacted(async () => ({
      ...(await statusOf(ctx, name)),
      deployed: (await handleOf(name)) !== null,
    })),
});

const batchArgs = {
  name: v.string(),
  batchSize: v.number(),
  dryRun: v.boolean(),
  // Rewinding sets a new `latestStart`, so a request that is repeated rewinds only once.
  rewind: v.optional(
    v.object({
      cursor: v.union(v.string(), v.null()),
      latestStart: v.number(),
    }),
  ),
};

/** Runs the next batch, and returns what it used. */
export const batch = internalMutation({
  args: batchArgs,
  handler: async (ctx, args) => {
    const result = await unredacted(() => runBatch(ctx, args));
    if (args.dryRun) {
      // Throwing rolls back. The component's own dry run does so before the metrics are read.
      throw new ConvexError({ dryRun: result });
    }
    return result;
  },
});

async function runBatch(
  ctx: MutationCtx,
  { name, batchSize, rewind }: ObjectType<typeof batchArgs>,
) {
  const before = await statusOf(ctx, name);
  const rewinds = rewind?.latestStart === before.latestStart;
  if (before.state === "inProgress" || (before.isDone && !rewinds)) {
    const metrics = await ctx.meta.getTransactionMetrics();
    return { status: before, processed: 0, written: 0, metrics };
  }
  const fnHandle = await handleOf(name);
  if (fnHandle === null) {
    throw new Error(`There is no function ${name}. Deploy it.`);
  }
  const after: MigrationStatus = await ctx.runMutation(component.lib.migrate, {
    name,
    fnHandle,
    batchSize,
    cursor: rewinds ? rewind.cursor : undefined,
    oneBatchOnly: true,
    dryRun: false,
  });
  if (after.error !== undefined) {
    throw new Error(after.error);
  }
  const metrics = await ctx.meta.getTransactionMetrics();
  const restarted = after.latestStart !== before.latestStart;
  // The component patches its own record, which it first has to insert.
  const ownWrites = before.latestStart === 0 ? 2 : 1;
  return {
    status: after,
    processed: after.processed - (restarted ? 0 : before.processed),
    written: Math.max(metrics.documentsWritten.used - ownWrites, 0),
    metrics,
  };
}

async function statusOf(
  ctx: QueryCtx | MutationCtx,
  name: string,
): Promise<MigrationStatus> {
  const statuses = await ctx.runQuery(component.lib.getStatus, {
    names: [name],
  });
  return statuses[0]!;
}

async function handleOf(name: string): Promise<string | null> {
  try {
    return await createFunctionHandle(makeFunctionReference<"mutation">(name));
  } catch {
    return null;
  }
}

/** A production deployment hides the text of every error but a ConvexError's data. */
async function unredacted<T>(work: () => Promise<T>): Promise<T> {
  try {
    return await work();
  } catch (error) {
    throw new ConvexError(
      error instanceof Error ? error.message : String(error),
    );
  }
}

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
