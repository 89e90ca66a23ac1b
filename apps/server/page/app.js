// The settings, the conversation and the calls to the server.

import { element, ReplyView } from "./reply.js";

const byId = (id) => document.getElementById(id);

// A control is a request option: a number, or one of `choices`.
const THRESHOLD = { min: 0, max: 1, step: "any" };
const DRAFT_CONTROLS = [
  { name: "draft_block_size", label: "Block size", min: 2 },
  { name: "draft_policy", label: "Policy", choices: ["auto", "fixed", "adaptive"] },
];
const STEPS_CONTROL = { name: "steps", label: "Max steps", min: 1 };

// Each method is spelt out in full, since the server and the checkpoint may have other defaults.
const drafting = (kind) => ({ generation_mode: "ar", draft_kind: kind });
const drafter = (kind, label, help) => ({ label, help, options: drafting(kind), controls: DRAFT_CONTROLS });

// In order of preference.
const METHODS = {
  dflash: drafter("dflash", "DFlash", "A small diffusion model drafts a block, and one pass checks it."),
  eagle3: drafter("eagle3", "EAGLE-3", "A small model drafts from the hidden states, and one pass checks it."),
  mtp: drafter("mtp", "MTP", "Multi-token prediction layers draft, and one pass checks them."),
  self: drafter("self", "Self-draft", "The model drafts a block by diffusion, then checks it. Same text as plain."),
  diffusion: {
    label: "Diffusion",
    help: "A canvas of tokens is denoised until it settles.",
    options: { generation_mode: "diffusion", diffusion_turbo: false },
    controls: [
      STEPS_CONTROL,
      { name: "diffusion_sampler", label: "Sampler", choices: ["entropy-bound", "confidence-threshold"] },
      { name: "block_length", label: "Max canvas", min: 1 },
    ],
  },
  turbo: {
    label: "Turbo",
    help: "Diffusion that freezes each token once it has settled.",
    options: { generation_mode: "diffusion", diffusion_turbo: true },
    controls: [STEPS_CONTROL, { name: "turbo_topk", label: "Top-k", min: 1 }],
  },
  ngram: drafter("ngram", "N-gram", "Drafts are looked up in the text so far, and one pass checks them."),
  plain: { label: "Plain", help: "One token per pass.", options: drafting("none"), controls: [] },
};

// For the models that fill masks.
const BLOCK_DIFFUSION = {
  label: "Diffusion",
  help: "Each block starts masked, and every pass fills in the tokens that the model is sure of.",
  options: { generation_mode: "diffusion" },
  controls: [
    { name: "block_length", label: "Block length", min: 1 },
    { name: "threshold", label: "Threshold", ...THRESHOLD },
  ],
};

let method = null;
let diffusion = null; // The method that rewrites a selection, if the model has one.
const replies = new WeakMap(); // From a finished reply's element to {view, earlier, message}.
let messages = [];
let images = []; // Data URLs for the next message.
let running = null; // The AbortController of the reply being streamed.

async function call(path, init = {}) {
  const headers = { "Content-Type": "application/json" };
  if (byId("key").value) headers.Authorization = `Bearer ${byId("key").value.trim()}`;
  const response = await fetch(path, { ...init, headers });
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  throw Object.assign(new Error(body?.error?.message ?? `HTTP ${response.status}`), { status: response.status });
}

async function* chunks(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unread = "";
  for (let part = await reader.read(); !part.done; part = await reader.read()) {
    const events = (unread + part.value).split("\n\n");
    unread = events.pop();
    for (const event of events.filter((text) => text.startsWith("data: "))) {
      if (event === "data: [DONE]") return;
      const chunk = JSON.parse(event.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
  throw new Error("The connection closed before the reply ended.");
}

function showProblem(message) {
  Object.assign(byId("problem"), { textContent: message ?? "", hidden: !message });
}

function control({ name, label, choices, ...limits }) {
  const input = choices
    ? element("select", { name }, new Option("default", ""), ...choices.map((text) => new Option(text, `"${text}"`)))
    : element("input", { name, type: "number", placeholder: "default", ...limits });
  return element("label", {}, label, input);
}

function chooseMethod(chosen) {
  method = chosen;
  byId("method-help").textContent = chosen.help;
  byId("method-options").replaceChildren(...chosen.controls.map(control));
}

// The values of the selects are JSON.
function requestOptions(chosen) {
  const options = { ...chosen.options };
  for (const input of byId("settings").querySelectorAll("[type=number], select")) {
    if (chosen !== method && byId("method-options").contains(input)) continue;
    if (input.value) options[input.name] = input.type === "number" ? input.valueAsNumber : JSON.parse(input.value);
  }
  return options;
}

function showModel(model) {
  byId("model-name").textContent = model.id;
  byId("model-facts").textContent = `${model.device}\nContext of ${model.max_model_len.toLocaleString()} tokens`;
  const methods = model.methods.includes("turbo") ? METHODS : { ...METHODS, diffusion: BLOCK_DIFFUSION };
  if (model.methods.includes("diffusion")) diffusion = methods.diffusion;
  // DiffusionGemma denoises by default, whatever could draft for it.
  const first = model.methods.includes("turbo") ? "diffusion" : Object.keys(methods).find((name) => model.methods.includes(name));
  for (const [value, entry] of Object.entries(methods).filter(([name]) => model.methods.includes(name))) {
    const onchange = () => chooseMethod(entry);
    const radio = element("input", { type: "radio", name: "method", value, checked: value === first, onchange });
    byId("methods").append(element("label", {}, radio, entry.label));
  }
  chooseMethod(methods[first]);
  byId("rewrite").hidden = !diffusion;
  byId("settings").hidden = false;
  byId("attach").hidden = !model.takes_images;
  byId("send").disabled = false;
}

async function connect() {
  try {
    const { data } = await (await call("v1/models")).json();
    byId("unlock").hidden = true;
    showProblem(null);
    if (!method) showModel(data[0]);
  } catch (error) {
    byId("unlock").hidden = error.status !== 401;
    showProblem(error.status === 401 && !byId("key").value ? "Enter this server's API key." : error.message);
  }
}

function setRunning(controller) {
  running = controller;
  byId("send").hidden = byId("clear").disabled = Boolean(running);
  byId("stop").hidden = !running;
  byId("again").disabled = Boolean(running) || messages.length === 0;
  byId("rewrite").disabled = Boolean(running) || !selectedSpan();
}

// Keeps the end in view, unless the reader has scrolled away from it.
function followEnd(change) {
  const scroller = byId("scroller");
  const atEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 60;
  change();
  if (atEnd) scroller.scrollTop = scroller.scrollHeight;
}

// Streams a reply to the messages `earlier` into `view`, and returns what went wrong, if anything did.
async function stream(view, earlier, options) {
  setRunning(new AbortController());
  const system = byId("system").value ? [{ role: "system", content: byId("system").value }] : [];
  const body = JSON.stringify({
    ...options,
    ...(diffusion && { logprobs: true, return_token_ids: true }), // For rewriting, which works on tokens.
    messages: [...system, ...earlier],
    stream: true,
    stream_options: { continuous_usage_stats: true },
    draft_frames: true,
  });
  let problem = null;
  try {
    const response = await call("v1/chat/completions", { method: "POST", body, signal: running.signal });
    for await (const chunk of chunks(response)) followEnd(() => view.add(chunk));
  } catch (error) {
    if (error.name !== "AbortError") problem = error.message;
  }
  followEnd(() => view.finish(problem));
  return problem;
}

async function answer() {
  const view = new ReplyView(method.label);
  const earlier = [...messages];
  byId("conversation").append(view.root);
  view.root.scrollIntoView();
  if (!(await stream(view, earlier, requestOptions(method)))) {
    messages.push(view.message);
    replies.set(view.root, { view, earlier, message: messages.at(-1) });
  }
  setRunning(null);
}

// The reply that holds the selection, with the options that have the selected tokens written again.
function selectedSpan() {
  const range = getSelection().rangeCount > 0 ? getSelection().getRangeAt(0) : null;
  const reply = replies.get(range?.startContainer.parentElement?.closest(".reply"));
  const options = reply?.view.canvasAround(range);
  return options && { reply, options };
}

async function rewrite({ reply, options }) {
  const chosen = method.options.generation_mode === "diffusion" ? method : diffusion;
  const view = new ReplyView(chosen.label);
  reply.view.root.replaceWith(view.root);
  // Without a temperature the same words would come back, and LLaDA2.2's editing would move the pinned tokens.
  const all = { temperature: 1, ...requestOptions(chosen), ...options, editing_threshold: null };
  const problem = await stream(view, reply.earlier, all);
  showProblem(problem);
  if (problem || running.signal.aborted) {
    view.root.replaceWith(reply.view.root);
  } else {
    replies.set(view.root, { ...reply, view, message: Object.assign(reply.message, view.message) });
  }
  setRunning(null);
}

function setImages(urls) {
  images = urls;
  byId("attachments").replaceChildren(...pictures());
}

function pictures() {
  return images.map((src) => element("img", { src, alt: "Attached image" }));
}

function send() {
  const text = byId("message").value;
  if (!method || running || !(text.trim() || images.length) || !byId("settings").reportValidity()) return;
  const parts = images.map((url) => ({ type: "image_url", image_url: { url } }));
  if (messages.at(-1)?.role === "user") messages.pop(); // It was refused, and would be again.
  messages.push({ role: "user", content: parts.length ? [...parts, { type: "text", text }] : text });
  byId("conversation").append(element("div", { className: "question" }, ...pictures(), text));
  byId("message").value = "";
  setImages([]);
  answer();
}

function onSubmit(id, action) {
  byId(id).addEventListener("submit", (event) => {
    event.preventDefault();
    action();
  });
}

onSubmit("unlock", connect);
onSubmit("composer", send);
byId("message").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  send();
});
byId("stop").addEventListener("click", () => running.abort());
byId("again").addEventListener("click", () => {
  if (!byId("settings").reportValidity()) return;
  if (messages.at(-1).role === "assistant") messages.pop();
  answer();
});
document.addEventListener("selectionchange", () => setRunning(running));
byId("rewrite").addEventListener("mousedown", (event) => event.preventDefault()); // Keeps the selection.
byId("rewrite").addEventListener("click", () => {
  const span = selectedSpan();
  if (span && byId("settings").reportValidity()) rewrite(span);
});
byId("clear").addEventListener("click", () => {
  messages = [];
  byId("conversation").replaceChildren();
  setImages([]);
  setRunning(null);
});
byId("attach").addEventListener("click", () => byId("files").click());
byId("files").addEventListener("change", ({ target }) => {
  for (const file of target.files) {
    const reader = new FileReader();
    reader.addEventListener("load", () => setImages([...images, reader.result]));
    reader.readAsDataURL(file);
  }
  target.value = "";
});

connect();
