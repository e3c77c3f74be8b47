// Builds the files in otel_rollout/_viewer/static, which are committed so that installing needs no Node.js.
// With --check it only tells whether they match the source.
import { readdirSync, readFileSync, writeFileSync } from "node:fs";
import { basename } from "node:path";
import { build } from "esbuild";

const target = "../otel_rollout/_viewer/static";
const { outputFiles, metafile } = await build({
  entryPoints: { app: "src/main.tsx" },
  outdir: target,
  bundle: true,
  minify: true,
  write: false,
  metafile: true,
  legalComments: "none",
  target: ["chrome111", "firefox128", "safari17"],
  define: { "process.env.NODE_ENV": '"production"' },
  banner: { js: "/* Built from frontend/. The bundled libraries' licences are in licenses.txt. */" },
});
const files = Object.fromEntries(outputFiles.map((file) => [basename(file.path), file.text]));

// A report has these inside its HTML.
if (/<\/script|<!--/i.test(files["app.js"]) || /<\/style/i.test(files["app.css"])) {
  throw new Error("the bundle holds text that would end its element in a report");
}

function licence(name) {
  const folder = `node_modules/${name}`;
  const { version, license, author } = JSON.parse(readFileSync(`${folder}/package.json`, "utf8"));
  const file = readdirSync(folder).find((each) => /^licen[cs]e/i.test(each));
  const text = file ? readFileSync(`${folder}/${file}`, "utf8").trim() : `By ${author?.name ?? author}.`;
  return `${name} ${version} (${license})\n\n${text.replaceAll("\r", "")}\n`;
}

const bundled = Object.values(metafile.outputs)
  .flatMap((output) => Object.entries(output.inputs))
  .flatMap(
    ([path, { bytesInOutput }]) => (bytesInOutput && path.match(/node_modules\/((?:@[^/]+\/)?[^/]+)/)?.[1]) || [],
  );
files["licenses.txt"] = [...new Set(bundled)]
  .sort()
  .map(licence)
  .join(`\n${"-".repeat(80)}\n\n`);

for (const [name, text] of Object.entries(files)) {
  if (!process.argv.includes("--check")) {
    writeFileSync(`${target}/${name}`, text);
  } else if (readFileSync(`${target}/${name}`, "utf8") !== text) {
    console.error(`${name} does not match its source: run \`make frontend\` and commit the result`);
    process.exitCode = 1;
  }
}
