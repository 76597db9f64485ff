// One deployment on a port of its own: Convex's HTTP API, and under /test/ the tests' controls.
import { once } from "node:events";
import { createServer } from "node:http";
import { text } from "node:stream/consumers";
import { setTimeout as sleep } from "node:timers/promises";
import { convexToJson, jsonToConvex } from "convex/values";

const BATCH = "carpool:batch";
// How long an action waits for each mutation, on the fake clock.
const LATENCY = 0.05;
const LOST = "Your request couldn't be completed. Try again later.";

export async function listen(handle) {
  const server = createServer((request, response) =>
    text(request)
      .then((body) => handle(request, JSON.parse(body || "{}"), response))
      .catch((error) => send(response, { status: 418, body: error.stack })),
  );
  // Closing an idle connection would be a fault that no test asked for.
  server.keepAliveTimeout = 0;
  await once(server.listen(0, "127.0.0.1"), "listening");
  return { server, url: `http://127.0.0.1:${server.address().port}` };
}

export function send(response, { status = 200, headers = {}, body = null }) {
  response.writeHead(status, { "content-type": "application/json", ...headers });
  response.end(typeof body === "string" ? body : JSON.stringify(body));
}

export class Deployment {
  /** Every call of the API, and every mutation of an action: path, arguments, and if it has run. */
  requests = [];
  /** How many requests have come for the API, well-formed or not. */
  received = 0;
  /** How many functions have failed on a limit of convex-test's. */
  limitsCrossed = 0;
  /**
   * What goes wrong. The first fault that matches a request applies, and is then used up
   * unless it is `lasting`.
   *
   * It matches by `path`, and by a batch size that is `above` a number. It may give an `answer`
   * in place of the function's, after `delay` seconds. Or it has an `action`:
   *   drop  cuts the connection, and runs nothing
   *   lose  runs the function, and cuts the connection or gives the `answer`
   *   hang  runs the function, and never answers
   *   late  cuts the connection, and runs the function after the next mutation
   *   kill  ends the action that sent it, and runs nothing
   */
  faults = [];
  #late = [];
  #turn = Promise.resolve();

  constructor(backend, { key, redact }) {
    Object.assign(this, { backend, key, redact });
    backend.fromAction = (...args) => this.#fromAction(...args);
  }

  async start() {
    const { server, url } = await listen((request, body, response) =>
      request.url.startsWith("/test/")
        ? this.#control(request.url.slice("/test/".length), body, response)
        : this.#api(request, body, response),
    );
    this.server = server;
    return url;
  }

  async #control(command, body, response) {
    const { backend } = this;
    const commands = {
      call: () => this.#inTurn(() => backend.callUnlimited(body.path, body.args)),
      faults: () => void (this.faults = body.faults),
      advance: () => {
        const count = () => this.requests.filter((each) => each.path === BATCH && each.over).length;
        const wanted = count() + (body.batches ?? Infinity);
        const enough = () => wanted < Infinity && count() >= wanted;
        return this.#inTurn(() => backend.clock.advance(body.seconds * 1000, enough));
      },
      log: () => ({
        requests: this.requests,
        received: this.received,
        limitsCrossed: this.limitsCrossed,
        scheduled: backend.scheduled,
        faults: this.faults.length,
      }),
      functions: () =>
        Object.entries(backend.modules[body.module])
          .filter(([, value]) => value.isQuery || value.isMutation || value.isAction)
          .map(([name, value]) => [name, value.isInternal === true]),
      close: () => void response.on("finish", () => this.server.close().closeAllConnections()),
    };
    send(response, { body: { value: (await commands[command]()) ?? null } });
  }

  async #api(request, body, response) {
    this.received += 1;
    const kind = { "/api/query": "isQuery", "/api/mutation": "isMutation" }[request.url];
    if (request.method !== "POST" || !kind) {
      return send(response, { status: 404, body: "" });
    }
    if (body.format !== "convex_encoded_json") {
      throw new Error(`unexpected format ${body.format}`);
    }
    const entry = { path: body.path, args: body.args, at: performance.now() / 1000, ran: false };
    this.requests.push(entry);
    const { authorization } = request.headers;
    if (authorization !== undefined && authorization !== `Convex ${this.key}`) {
      const message = "The provided admin key was invalid for this instance";
      return send(response, { status: 401, body: { code: "BadAdminKey", message } });
    }
    const run = async () => {
      const answer = await this.#inTurn(() => this.#run(body, kind, authorization !== undefined));
      Object.assign(entry, { ran: true, value: answer.value });
      return answer;
    };
    const { action, answer, delay = 0 } = this.#takeFault(body);
    if (answer && !action) {
      await sleep(delay * 1000);
      return send(response, answer);
    }
    if (action === "late") this.#late.push(run);
    if (action === "late" || action === "drop") return response.destroy();
    const result = await run();
    if (kind === "isMutation") {
      for (const late of this.#late.splice(0)) await late();
    }
    if (action === "lose" && !answer) return response.destroy();
    if (action !== "hang") send(response, answer ?? { body: result });
  }

  /** An action meets the same faults, but sees only the text of an error, and never redacted. */
  async #fromAction(path, args, runMutation, die) {
    const { clock } = this.backend;
    const entry = { path, args, ran: false };
    this.requests.push(entry);
    const { action, answer, delay = LATENCY } = this.#takeFault({ path, args });
    const run = async () => {
      entry.ran = true;
      entry.value = await runMutation().catch((error) => {
        this.limitsCrossed += error.message.includes("This is a Convex limit");
        throw error;
      });
      return entry.value;
    };
    const lost = () => {
      const { message, errorMessage } = answer?.body ?? {};
      return new Error(message ?? errorMessage?.split("\n")[1] ?? LOST);
    };
    await clock.sleep(delay * 1000);
    Object.assign(entry, { at: clock.now / 1000, over: true });
    if (action === "kill") return new Promise(() => die(new Error("killed")));
    if (action === "late") this.#late.push(() => run().catch(() => {}));
    if (action === "late" || action === "drop" || (answer && !action)) throw lost();
    const value = await run();
    for (const late of this.#late.splice(0)) await late();
    if (action === "lose") throw lost();
    return action === "hang" ? new Promise(() => {}) : value;
  }

  #takeFault({ path, args }) {
    const index = this.faults.findIndex(
      (fault) => fault.path === path && !(args.batchSize <= fault.above),
    );
    if (index < 0) return {};
    return this.faults[index].lasting ? this.faults[index] : this.faults.splice(index, 1)[0];
  }

  /** One call at a time, so that none meets the limits that another has lifted. */
  #inTurn(call) {
    const result = this.#turn.then(call);
    this.#turn = result.catch(() => {});
    return result;
  }

  async #run({ path, args }, kind, isAdmin) {
    const logLines = [];
    const logs = () => (this.redact || !logLines.length ? {} : { logLines });
    const found = this.backend.find(path);
    if (!found?.[kind] || (found.isInternal && !isAdmin)) {
      return this.#error(`Could not find public function for '${path}'.`);
    }
    try {
      const value = await this.backend.call(path, jsonToConvex(args), logLines);
      return { status: "success", value: convexToJson(value ?? null), ...logs() };
    } catch (error) {
      this.limitsCrossed += error.message.includes("This is a Convex limit");
      const data = error.data === undefined ? {} : { errorData: convexToJson(error.data) };
      return { ...this.#error(`Uncaught ${error.name}: ${error.message}`), ...data, ...logs() };
    }
  }

  #error(text) {
    const id = this.requests.length.toString(16).padStart(16, "0");
    const errorMessage = `[Request ID: ${id}] Server Error${this.redact ? "" : `\n${text}\n`}`;
    return { status: "error", errorMessage };
  }
}
