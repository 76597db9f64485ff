// Stands in for the output of `npx convex codegen`, which needs a deployment.
import type { ComponentApi } from "@convex-dev/migrations/_generated/component.js";
import { componentsGeneric } from "convex/server";

export const components = componentsGeneric() as unknown as {
  migrations: ComponentApi<"migrations">;
};
