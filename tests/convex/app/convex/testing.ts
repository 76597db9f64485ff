// What the tests do to a deployment, and how they look at it.
import { v } from "convex/values";
import { internalMutation, internalQuery } from "./_generated/server.js";
import { migrations } from "./migrations.js";

export const seed = internalMutation({
  args: { count: v.number(), bytes: v.number(), status: v.string() },
  handler: async (ctx, { count, bytes, status }) => {
    const payload = "x".repeat(bytes);
    for (let made = 0; made < count; made++) {
      await ctx.db.insert("jobs", { status, payload, visits: 0 });
    }
  },
});

export const mend = internalMutation({
  args: {},
  handler: async (ctx) => {
    const broken = ctx.db
      .query("jobs")
      .withIndex("by_status_completedAt", (i) => i.eq("status", "broken"));
    for (const job of await broken.collect()) {
      await ctx.db.patch("jobs", job._id, { status: "pending" });
    }
  },
});

export const cancel = internalMutation({
  args: { name: v.string() },
  handler: (ctx, { name }) => migrations.cancel(ctx, name),
});

export const statuses = internalQuery({
  args: {},
  handler: (ctx) => migrations.getStatus(ctx, {}),
});

/** How many jobs were met how often, as pairs of visits and jobs. */
export const visits = internalQuery({
  args: {},
  handler: async (ctx) => {
    const counts = new Map<number, number>();
    for await (const job of ctx.db.query("jobs")) {
      counts.set(job.visits, (counts.get(job.visits) ?? 0) + 1);
    }
    return [...counts];
  },
});

export const visitOrder = internalQuery({
  args: {},
  handler: async (ctx) =>
    (await ctx.db.query("visits").collect()).map((visit) => visit.status),
});
