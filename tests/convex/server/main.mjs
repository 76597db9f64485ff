// Usage: node main.mjs PROJECT
//
// Builds the functions in PROJECT/convex, and prints a loopback URL. Each POST to it starts an
// empty deployment of them. The server ends when its standard input does.
import { readdirSync } from "node:fs";
import { join } from "node:path";
import { pathToFileURL } from "node:url";
import { build } from "esbuild";
import { Backend } from "./backend.mjs";
import { Deployment, listen, send } from "./deployment.mjs";

const [source, built] = ["convex", "built"].map((folder) => join(process.argv[2], folder));
const names = readdirSync(source)
  .filter((file) => file.endsWith(".ts"))
  .map((file) => file.slice(0, -".ts".length));
await build({
  entryPoints: names.map((name) => join(source, `${name}.ts`)),
  outdir: built,
  outExtension: { ".js": ".mjs" },
  bundle: true,
  packages: "external",
  format: "esm",
});
const modules = {};
for (const name of names) {
  modules[name] = await import(pathToFileURL(join(built, `${name}.mjs`)));
}

const { url } = await listen(async (_request, { without, ...options }, response) => {
  const deployed = Object.entries(modules).filter(([name]) => name !== without);
  const backend = new Backend(Object.fromEntries(deployed), options);
  send(response, { body: { url: await new Deployment(backend, options).start() } });
});
process.stdout.write(`${url}\n`);
process.stdin.on("end", () => process.exit()).resume();
