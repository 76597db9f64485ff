// convex-test, running the real component, with the backend's ways where the two differ.
import { AsyncLocalStorage } from "node:async_hooks";
import { format } from "node:util";
import { convexTest } from "convex-test";
import { getFunctionName, makeFunctionReference } from "convex/server";
import { Clock } from "./clock.mjs";

const WORDING = [
  ["Scanned too many documents", "Too many documents read"],
  ["Read too much data", "Too many bytes read"],
  ["Too many index ranges read", "Too many reads"],
  ["Wrote too many documents", "Too many writes"],
  ["Wrote too much data", "Too many bytes written"],
  [
    "Scheduled too many functions in a single function execution",
    "Too many functions scheduled by this mutation",
  ],
  [
    "Scheduled function arguments too large in a single function execution",
    "Too large total size of the arguments of scheduled functions from this mutation",
  ],
];
// The backend looks a document up by its id before it changes it, which counts as a query.
const LOOKUPS = new Set(["1.0/shallowMerge", "1.0/replace", "1.0/remove"]);
const UNLIMITED = Object.fromEntries(
  ["bytesRead", "bytesWritten", "documentsRead", "documentsWritten", "databaseQueries"].map(
    (metric) => [metric, Infinity],
  ),
);

const COMPONENT = new URL(
  "dist/component/",
  import.meta.resolve("@convex-dev/migrations/package.json"),
);
const componentSchema = (await import(new URL("schema.js", COMPONENT))).default;
const componentLib = await import(new URL("lib.js", COMPONENT));
const componentModules = { "_generated/api.js": null, "lib.js": async () => componentLib };

const current = new AsyncLocalStorage();
const [realNow, realSetTimeout] = [Date.now, setTimeout];
Date.now = () => current.getStore()?.backend.clock.now ?? realNow();
globalThis.setTimeout = (...args) => {
  const clock = current.getStore()?.backend.clock;
  return clock ? clock.setTimeout(...args) : realSetTimeout(...args);
};

export class Backend {
  /** How many batches the component has scheduled for itself. */
  scheduled = 0;
  clock = new Clock();
  cancelled = new Set();
  /** Stands between an action and each of its mutations. `die` ends the action at once. */
  fromAction = (_path, _args, run, _die) => run();

  /**
   * `modules` holds the application's modules by name, and `limits` lowers Convex's own. With
   * `novel`, it reports the files written as a metric that carpool has never heard of.
   */
  constructor(modules, { limits, novel, deploymentClass }) {
    Object.assign(this, { modules, novel, deploymentClass, limits: { ...limits } });
    const loaders = Object.entries(modules).map(([name, module]) => {
      const exports = Object.entries(module).map(([key, value]) => [key, this.#watched(value)]);
      return [`${name}.js`, async () => Object.fromEntries(exports)];
    });
    this.convex = convexTest({
      schema: modules.schema.default,
      modules: { "_generated/api.js": null, ...Object.fromEntries(loaders) },
      transactionLimits: this.limits,
    });
    this.convex.registerComponent("migrations", componentSchema, componentModules);
    interceptSyscalls();
  }

  #watched(exported) {
    if (!exported.isAction) return exported;
    const _handler = (ctx, args) =>
      new Promise((resolve, die) => {
        const runMutation = (reference, args) =>
          this.fromAction(
            getFunctionName(reference),
            args,
            () => this.clock.stoppedFor(ctx.runMutation(reference, args)),
            die,
          );
        exported._handler({ ...ctx, runMutation }, args).then(resolve, die);
      });
    return { ...exported, _handler };
  }

  find(path) {
    const [module, name = "default"] = path.split(":");
    const found = this.modules[module.replace(/\.js$/, "")]?.[name];
    return found?.isQuery || found?.isMutation || found?.isAction ? found : undefined;
  }

  /** Runs a function. What it logs is added to `logLines`. */
  call(path, args, logLines = []) {
    const kind = this.find(path).isQuery ? "query" : "mutation";
    return current.run({ backend: this, logLines }, () =>
      this.convex[kind](makeFunctionReference(path), args),
    );
  }

  /** Runs a function of the tests' own, which may read and write any amount. */
  async callUnlimited(path, args) {
    // convex-test reads this object as each transaction begins.
    const limits = { ...this.limits };
    Object.assign(this.limits, UNLIMITED);
    const result = this.call(path, args);
    return result.finally(() => {
      for (const metric in UNLIMITED) delete this.limits[metric];
      Object.assign(this.limits, limits);
    });
  }
}

let intercepting = false;

function interceptSyscalls() {
  if (intercepting) return;
  intercepting = true;
  const real = globalThis.Convex;
  globalThis.Convex = {
    jsSyscall: (op, args) => real.jsSyscall(op, args),
    syscall(op, args) {
      try {
        return real.syscall(op, args);
      } catch (error) {
        throw reworded(error);
      }
    },
    asyncSyscall: (op, args) =>
      asyncSyscall(real, op, args).catch((error) => {
        if (op === "1.0/runUdf") {
          error.message = `Uncaught ${error.name}: ${error.message}\n    at handler (a.ts:1:1)\n`;
        }
        throw reworded(error);
      }),
  };
}

async function asyncSyscall(real, op, json) {
  const { backend } = current.getStore();
  if (LOOKUPS.has(op)) {
    await real.asyncSyscall("1.0/get", '{"id": "none"}');
  } else if (op === "1.0/createFunctionHandle") {
    const { name } = JSON.parse(json);
    if (name !== undefined && !backend.find(name)) {
      throw new Error("Function handle not found");
    }
  } else if (op === "1.0/schedule") {
    const { name } = JSON.parse(json);
    backend.scheduled += name === "lib:migrate";
    // Whatever a cancelled function schedules is cancelled too, which would end a run unseen.
    const { scheduledFunctionId: id } = JSON.parse(
      await real.asyncSyscall("1.0/getRequestMetadata", "{}"),
    );
    if (backend.cancelled.has(id) && name !== "lib:migrate") {
      throw new Error("a cancelled function has scheduled another");
    }
  } else if (op === "1.0/cancel_job") {
    backend.cancelled.add(JSON.parse(json).id);
  }
  const result = await real.asyncSyscall(op, json);
  if (op === "1.0/getDeploymentMetadata" && backend.deploymentClass) {
    return JSON.stringify({ ...JSON.parse(result), class: backend.deploymentClass });
  }
  const renames = op === "1.0/getTransactionMetrics" && backend.novel;
  return renames ? result.replace("filesWritten", "gadgetsMade") : result;
}

function reworded(error) {
  for (const [theirs, backends] of WORDING) {
    error.message = error.message.replace(theirs, backends);
  }
  if (current.getStore().backend.novel) {
    error.message = error.message.replace(/Too many files stored.*/, "Out of gadgets (limit: 10)");
  }
  return error;
}

for (const level of ["debug", "info", "log", "warn", "error"]) {
  console[level] = (...parts) =>
    current.getStore()?.logLines.push(`[${level.toUpperCase()}] ${format(...parts)}`);
}
