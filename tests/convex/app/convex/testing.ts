// What the tests do to a deployment, and how they look at it.
import { v } from "convex/values";
import { internalMutation, internalQuery } from "./_generated/server.js";
import { Sizer } from "./carpool.js";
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

/** Checks no arguments, so it runs whatever it is given. */
export const wipe = internalMutation({
  handler: async (ctx) => {
    for await (const job of ctx.db.query("jobs")) await ctx.db.delete("jobs", job._id);
  },
});

/** The names of the functions that are scheduled or running. With `cancel`, that one ends. */
export const scheduled = internalMutation({
  args: { cancel: v.optional(v.string()) },
  handler: async (ctx, { cancel }) => {
    const names = [];
    for await (const { _id, name, state } of ctx.db.system.query("_scheduled_functions")) {
      if (state.kind !== "pending" && state.kind !== "inProgress") continue;
      if (name === cancel) await ctx.scheduler.cancel(_id);
      else names.push(name);
    }
    return names.sort();
  },
});

/** How often carpool's watchdog has run. */
export const watches = internalQuery({
  args: {},
  handler: async (ctx) =>
    (await ctx.db.system.query("_scheduled_functions").collect()).filter(
      ({ name, state }) => name === "carpool:watch" && state.kind === "success",
    ).length,
});

/** The size after each step: a count and its shares, or null for a failure. */
export const sizes = internalQuery({
  args: { first: v.number(), fixed: v.boolean(), steps: v.any() },
  handler: (_ctx, { first, fixed, steps }) => {
    const sizer = new Sizer(first, fixed ? first : undefined);
    return (steps as ([number | null, number[]] | null)[]).map((step) => {
      if (step) sizer.succeeded(step[0] ?? sizer.size, step[1]);
      return step || sizer.failed() ? sizer.size : null;
    });
  },
});
