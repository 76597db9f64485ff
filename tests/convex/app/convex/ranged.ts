import { ranges } from "./carpool.js";
import { migrations } from "./migrations.js";

export const openJobs = migrations.define({
  table: "jobs",
  customRange: ranges(
    (q) => q.withIndex("by_status_completedAt", (i) => i.eq("status", "running")),
    (q) => q.withIndex("by_status_completedAt", (i) => i.eq("status", "paused")),
    (q) => q.withIndex("by_status_completedAt", (i) => i.eq("status", "pending")),
  ),
  migrateOne: async (ctx, job) => {
    await ctx.db.insert("visits", { status: job.status });
    return { visits: job.visits + 1 };
  },
});

export const startJobs = migrations.define({
  table: "jobs",
  customRange: ranges(
    (q) => q.withIndex("by_status_completedAt", (i) => i.eq("status", "pending")),
    (q) => q.withIndex("by_status_completedAt", (i) => i.eq("status", "running")),
  ),
  migrateOne: (_ctx, job) => ({ status: "running", visits: job.visits + 1 }),
});

migrations.define({
  table: "jobs",
  // @ts-expect-error The table's types reach each range.
  customRange: ranges((q) => q.withIndex("no_such_index")),
  migrateOne: () => {},
});
