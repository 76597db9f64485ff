import { defineSchema, defineTable } from "convex/server";
import { v } from "convex/values";

export default defineSchema({
  jobs: defineTable({
    status: v.string(),
    completedAt: v.optional(v.number()),
    payload: v.string(),
    visits: v.number(),
    priority: v.optional(v.number()),
  }).index("by_status_completedAt", ["status", "completedAt"]),
  visits: defineTable({ status: v.string() }),
});
