// One reply: its text as it forms, its figures, and a replay of its steps.

import { copyButton, element, fromTemplate, showProblem } from "./dom.js";
import { Prose } from "./markdown.js";

const REPLAY_STEP_MS = 280;
// The engine may be on the same processor, so drawing a reply as it comes takes only this share of the time.
const DRAWING_SHARE = 0.1;
const MAX_WAIT_MS = 1000;

// A reply is plain data, so that it can be stored.
export function newReply(label, content = "") {
  return {
    label,
    steps: content ? [{ reasoning: "", content, tokens: 0 }] : [], // What each chunk brought, with its draft `frame`.
    pieces: [], // Every token, if the request asked for them: {id, bytes}.
    stats: null, // These two come only if it ran to its end.
    finishReason: null,
    problem: null,
    isChanged: false, // Whether it replaced another, by an edit or a rewrite.
  };
}

export const textOf = ({ steps }, part = "content") => steps.map((step) => step[part]).join("");

function draftSpan({ text, tokens, settled }) {
  return element("span", { className: settled ? "settled" : "guess" }, text || (settled ? "" : " ·".repeat(tokens)));
}

function burstsOf(steps, part) {
  const bursts = [];
  let start = 0;
  for (const { [part]: text, tokens } of steps) {
    if (text && tokens > 1) bursts.push({ start, end: start + text.length, tokens, odd: bursts.length % 2 === 1 });
    start += text.length;
  }
  return bursts;
}

// UTF-8 as a string with one character for each byte, in which tokens can be measured and text can be searched.
const asBytes = (bytes) => Array.from(bytes, (byte) => String.fromCharCode(byte)).join("");
const utf8 = (text) => asBytes(new TextEncoder().encode(text));

const speedFigure = (rate) => [rate.toFixed(rate < 100 ? 1 : 0), "tokens/s"];

function finalFigures({ stats, finishReason }) {
  const figures = [speedFigure(stats.generation_tps), [stats.tokens_per_pass.toFixed(2), "tokens/pass"]];
  const steps = stats.diffusion_denoising_steps ?? stats.diffusion_denoise_nfe;
  if (steps) figures.push([steps, steps > 1 ? "denoising steps" : "denoising step"]);
  if (stats.draft_n) figures.push([`${Math.round((100 * stats.draft_n_accepted) / stats.draft_n)}%`, "of drafts kept"]);
  if (stats.cached_tokens) figures.push([stats.cached_tokens, "cached"]);
  if (finishReason === "length") figures.push(["", "cut short"]);
  return figures;
}

export class ReplyView {
  root = fromTemplate("reply");
  #thought = new Prose(this.root.querySelector(".thought .prose"));
  #answer = new Prose(this.root.querySelector(".answer"));
  #slider = this.root.querySelector(".timeline input");
  #play = this.root.querySelector(".timeline button");
  #drawn = 0; // How many of the steps are on the page.
  #tokens;
  #started = null; // When the first chunk came.
  #nextDraw = null;
  #drawingMs = 0; // What the last one took.
  #player = null;

  constructor(reply, onEdit) {
    this.reply = reply;
    this.#tokens = reply.stats?.generation_tokens ?? reply.steps.reduce((sum, { tokens }) => sum + tokens, 0);
    this.#showFigures([]);
    this.root.querySelector(".tools").prepend(copyButton(() => textOf(reply)));
    this.root.querySelector(".edit").addEventListener("click", onEdit);
    this.#slider.addEventListener("input", () => {
      this.#pause();
      this.#seek(this.#slider.valueAsNumber);
    });
    this.#play.addEventListener("click", () => (this.#player ? this.#pause() : this.#replay()));
  }

  // The reply as a canvas whose hole is the tokens that `range` touches. Null unless that is text of the final answer.
  canvasAround(range) {
    const { steps, pieces } = this.reply;
    const span = this.#drawn === steps.length && this.#answer.spanOf(range);
    if (!span) return null;
    const text = textOf(this.reply);
    const answerStart = pieces.map(({ bytes }) => bytes).join("").lastIndexOf(utf8(text));
    if (answerStart < 0) return null;
    const [start, end] = span.map((offset) => answerStart + utf8(text.slice(0, offset)).length);

    const canvas = [{ token_ids: [] }, { hole: 0 }, { token_ids: [] }];
    let offset = 0;
    for (const { id, bytes } of pieces) {
      if (offset >= end) canvas[2].token_ids.push(id);
      else if (offset + bytes.length > start) canvas[1].hole += 1;
      else canvas[0].token_ids.push(id);
      offset += bytes.length;
    }
    return { canvas, max_tokens: pieces.length };
  }

  add({ choices: [choice], usage, stats }) {
    if (!choice) return;
    const { steps, pieces } = this.reply;
    const tokens = usage.completion_tokens - this.#tokens;
    this.#tokens += tokens;
    this.#started ??= performance.now();
    choice.token_ids?.forEach((id, i) => pieces.push({ id, bytes: asBytes(choice.logprobs.content[i].bytes) }));
    if (choice.finish_reason) {
      Object.assign(this.reply, { stats, finishReason: choice.finish_reason });
      return;
    }
    const { reasoning_content: reasoning, content } = choice.delta;
    steps.push({ reasoning: reasoning ?? "", content: content ?? "", tokens, frame: choice.draft_frame });
    this.#nextDraw ??= setTimeout(() => this.#drawLive(), Math.min(this.#drawingMs / DRAWING_SHARE, MAX_WAIT_MS));
  }

  // Shows the reply as it ended, however that was.
  finish() {
    clearTimeout(this.#nextDraw);
    const { steps, stats, problem } = this.reply;
    if (steps.at(-1)?.frame) steps.push({ reasoning: "", content: "", tokens: 0 });
    this.#slider.max = steps.length;
    this.#seek(steps.length);
    this.#showFigures(stats ? finalFigures(this.reply) : this.#tokens > 0 ? [["", "stopped"]] : []);
    this.root.querySelector(".timeline").hidden = steps.length < 2;
    this.root.querySelector(".tools").hidden = !textOf(this.reply);
    showProblem(problem, this.root.querySelector(".error"));
    return this;
  }

  #drawLive() {
    const now = performance.now();
    const seconds = (now - this.#started) / 1000;
    this.#draw(this.reply.steps.length);
    this.#showFigures(seconds > 0.2 ? [speedFigure(this.#tokens / seconds)] : []);
    this.root.getBoundingClientRect(); // Lays the text out now, so that this is timed too.
    this.#drawingMs = performance.now() - now;
    this.#nextDraw = null;
  }

  #draw(count) {
    const steps = this.reply.steps.slice(0, count);
    const [reasoning, content] = ["reasoning", "content"].map((part) => textOf({ steps }, part));
    const draft = steps.at(-1)?.frame?.spans.map(draftSpan) ?? [];
    const isThinking = reasoning && !content;
    this.#thought.show(reasoning, burstsOf(steps, "reasoning"), isThinking ? draft : []);
    this.#answer.show(content, burstsOf(steps, "content"), isThinking ? [] : draft);
    this.root.querySelector(".thought").hidden = !reasoning;
    this.#drawn = count;
  }

  #seek(count) {
    // The slider would move under the pointer if the text above it shrank.
    const text = this.root.querySelector(".text");
    if (count === this.reply.steps.length) text.style.minHeight = "";
    else text.style.minHeight ||= `${text.offsetHeight}px`;
    this.#draw(count);
    this.#slider.value = count;
    this.root.querySelector("output").textContent = `${count} / ${this.reply.steps.length}`;
  }

  #replay() {
    const { steps } = this.reply;
    if (this.#drawn === steps.length) this.#seek(0);
    this.#play.textContent = "Pause";
    this.#player = setInterval(() => {
      this.#seek(this.#drawn + 1);
      if (this.#drawn === steps.length) this.#pause();
    }, REPLAY_STEP_MS);
  }

  #pause() {
    clearInterval(this.#player);
    this.#player = null;
    this.#play.textContent = "Replay";
  }

  #showFigures(figures) {
    const length = this.#tokens > 0 ? [[this.#tokens, "tokens"]] : [];
    const show = ([value, unit]) => element("span", {}, element("b", {}, String(value)), ` ${unit}`);
    this.root.querySelector(".figures").replaceChildren(...[[this.reply.label, ""], ...length, ...figures].map(show));
  }
}
