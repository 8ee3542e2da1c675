// Makes one call with a real Node client, for `stormgauge learn`.
// usage: node call.mjs NODE_MODULES openai|vercel [--stream] [--timeout SECONDS]
import { createRequire } from "node:module";
import { pathToFileURL } from "node:url";
import { parseArgs } from "node:util";

const options = { stream: { type: "boolean" }, timeout: { type: "string" } };
const { values, positionals } = parseArgs({ options, allowPositionals: true });
const [folder, client] = positionals;
const load = (name) => import(pathToFileURL(createRequire(`${folder}/`).resolve(name)));
const timeout = values.timeout && values.timeout * 1000;
const prompt = "What is the capital of France?";

let answer = "";
if (client === "openai") {
  const { OpenAI } = await load("openai");
  const request = { model: "m", messages: [{ role: "user", content: prompt }], stream: values.stream };
  const reply = await new OpenAI({ timeout }).chat.completions.create(request);
  if (values.stream) for await (const chunk of reply) answer += chunk.choices[0]?.delta.content ?? "";
  else answer = reply.choices[0].message.content;
} else {
  const [{ generateText, streamText }, { openai }] = await Promise.all(["ai", "@ai-sdk/openai"].map(load));
  const request = { model: openai.chat("m"), prompt, timeout };
  answer = await (values.stream ? streamText(request) : await generateText(request)).text;
}
console.log(answer);
