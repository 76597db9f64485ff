// convex-test, running the real component, with the backend's ways where the two differ.
import { AsyncLocalStorage } from "node:async_hooks";
import { convexTest } from "convex-test";
import { makeFunctionReference } from "convex/server";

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
const HOUR = 3600;

const COMPONENT = new URL(
  "dist/component/",
  import.meta.resolve("@convex-dev/migrations/package.json"),
);
const componentSchema = (await import(new URL("schema.js", COMPONENT))).default;
const componentModules = {
  "_generated/api.js": () => import(new URL("_generated/api.js", COMPONENT)),
  "lib.js": () => import(new URL("lib.js", COMPONENT)),
};

const current = new AsyncLocalStorage();

export class Backend {
  /** How many batches the component has scheduled for itself. */
  scheduled = 0;
  /** Whether those stay pending. */
  holdScheduled = false;

  /** `modules` holds the application's modules by name, and `limits` lowers Convex's own. */
  constructor(modules, limits) {
    this.modules = modules;
    this.limits = { ...limits };
    const loaders = Object.entries(modules).map(([name, module]) => [
      `${name}.js`,
      async () => module,
    ]);
    this.convex = convexTest({
      schema: modules.schema.default,
      modules: { "_generated/api.js": null, ...Object.fromEntries(loaders) },
      transactionLimits: this.limits,
    });
    this.convex.registerComponent("migrations", componentSchema, componentModules);
    interceptSyscalls();
  }

  find(path) {
    const [module, name = "default"] = path.split(":");
    const found = this.modules[module.replace(/\.js$/, "")]?.[name];
    return found?.isQuery || found?.isMutation ? found : undefined;
  }

  /** Runs a function. What it logs as errors is added to `logLines`. */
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
    const args = JSON.parse(json);
    if (args.name === "lib:migrate") {
      backend.scheduled += 1;
      json = JSON.stringify({ ...args, ts: args.ts + (backend.holdScheduled ? HOUR : 0) });
    }
  }
  return real.asyncSyscall(op, json);
}

function reworded(error) {
  for (const [theirs, backends] of WORDING) {
    error.message = error.message.replace(theirs, backends);
  }
  return error;
}

console.debug = console.info = console.warn = console.log = () => {};
console.error = (line) => current.getStore()?.logLines.push(`[ERROR] '${line}'`);
