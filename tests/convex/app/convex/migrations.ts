// An application's migrations. None is idempotent: `visits` shows how often a document was met.
import { Migrations } from "@convex-dev/migrations";
import { makeFunctionReference } from "convex/server";
import { components } from "./_generated/api.js";
import { internalMutation } from "./_generated/server.js";
import schema from "./schema.js";

export const migrations = new Migrations(components.migrations, {
  internalMutation,
  schema,
});

export const addPriority = migrations.define({
  table: "jobs",
  migrateOne: (_ctx, job) => {
    if (job.status === "broken") {
      throw new Error("this job has no owner");
    }
    return { priority: 1, visits: job.visits + 1 };
  },
});

export const inParallel = migrations.define({
  table: "jobs",
  parallelize: true,
  migrateOne: (_ctx, job) => ({ visits: job.visits + 1 }),
});

export const notify = migrations.define({
  table: "jobs",
  migrateOne: async (ctx, job) => {
    const never = makeFunctionReference<"mutation">("testing:seed");
    await ctx.scheduler.runAfter(3_600_000, never, { payload: job.payload });
    return { visits: job.visits + 1 };
  },
});

export const archive = migrations.define({
  table: "jobs",
  migrateOne: async (ctx, job) => {
    await ctx.storage.store(new Blob([job.payload]));
    return { visits: job.visits + 1 };
  },
});

/** The component's runner, which is a mutation but not a migration. */
export const runIt = migrations.runner(
  makeFunctionReference("migrations:addPriority") as never,
);
