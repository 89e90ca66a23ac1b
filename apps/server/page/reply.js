// One reply: its text as it forms, its figures, and a replay of its steps.

const REPLAY_STEP_MS = 280;

// Strings among `children` become text nodes, never markup.
export function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function draftSpan({ text, tokens, settled }) {
  return element("span", { className: settled ? "settled" : "guess" }, text || (settled ? "" : " ·".repeat(tokens)));
}

// UTF-8 as a string with one character for each byte, in which tokens can be measured and text can be searched.
const asBytes = (bytes) => Array.from(bytes, (byte) => String.fromCharCode(byte)).join("");
const utf8 = (text) => asBytes(new TextEncoder().encode(text));

export class ReplyView {
  root = document.getElementById("reply").content.firstElementChild.cloneNode(true);
  #thought = this.root.querySelector(".thought .prose");
  #answer = this.root.querySelector(".answer");
  #slider = this.root.querySelector(".timeline input");
  #play = this.root.querySelector(".timeline button");
  #draft = element("span", { className: "draft" });
  #steps = []; // What each chunk brought: {reasoning, content, tokens, frame}.
  #drawn = 0; // How many of the steps are on the page.
  #tokens = 0;
  #pieces = []; // Every token, if the request asked for them: {id, bytes}.
  #started = performance.now();
  #player = null;
  #method;

  constructor(method) {
    this.#method = method;
    this.#showFigures([]);
    this.#slider.addEventListener("input", () => {
      this.#pause();
      this.#seek(this.#slider.valueAsNumber);
    });
    this.#play.addEventListener("click", () => (this.#player ? this.#pause() : this.#replay()));
  }

  get message() {
    const whole = (part) => this.#steps.map((step) => step[part]).join("");
    return { role: "assistant", content: whole("content"), reasoning_content: whole("reasoning") || undefined };
  }

  // The reply as a canvas whose hole is the tokens that `range` touches. Null unless that is text of the final answer.
  canvasAround(range) {
    if (!this.#answer.contains(range.commonAncestorContainer) || this.#drawn < this.#steps.length) return null;
    const before = new Range();
    before.setStart(this.#answer, 0);
    before.setEnd(range.startContainer, range.startOffset);
    const answerStart = this.#pieces.map(({ bytes }) => bytes).join("").lastIndexOf(utf8(this.message.content));
    const start = answerStart + utf8(before.toString()).length;
    const end = start + utf8(range.toString()).length;
    if (answerStart < 0 || start === end) return null;

    const canvas = [{ token_ids: [] }, { hole: 0 }, { token_ids: [] }];
    let offset = 0;
    for (const { id, bytes } of this.#pieces) {
      if (offset >= end) canvas[2].token_ids.push(id);
      else if (offset + bytes.length > start) canvas[1].hole += 1;
      else canvas[0].token_ids.push(id);
      offset += bytes.length;
    }
    return { canvas, max_tokens: this.#pieces.length };
  }

  add(chunk) {
    const [choice] = chunk.choices;
    if (!choice) return;
    const tokens = chunk.usage.completion_tokens - this.#tokens;
    const { reasoning_content: reasoning = "", content = "" } = choice.delta;
    this.#tokens += tokens;
    choice.token_ids?.forEach((id, i) => this.#pieces.push({ id, bytes: asBytes(choice.logprobs.content[i].bytes) }));
    if (choice.finish_reason) {
      this.#showStats(chunk.stats, choice);
      return;
    }
    this.#steps.push({ reasoning, content, tokens, frame: choice.draft_frame });
    this.#draw(this.#steps.length);
    this.#showFigures(this.#speed((performance.now() - this.#started) / 1000));
  }

  // However the stream ended.
  finish(problem) {
    if (this.#steps.at(-1)?.frame) this.#steps.push({ reasoning: "", content: "", tokens: 0 });
    this.#slider.max = this.#steps.length;
    this.#seek(this.#steps.length);
    this.root.querySelector(".timeline").hidden = this.#steps.length < 2;
    Object.assign(this.root.querySelector(".error"), { textContent: problem ?? "", hidden: !problem });
  }

  #draw(count) {
    if (count < this.#drawn) {
      this.#thought.replaceChildren();
      this.#answer.replaceChildren();
      this.#drawn = 0;
    }
    this.#draft.remove();
    for (const { reasoning, content, tokens } of this.#steps.slice(this.#drawn, count)) {
      const piece = (text) => (tokens > 1 ? element("span", { className: "burst", title: `${tokens} tokens` }, text) : text);
      if (reasoning) this.#thought.append(piece(reasoning));
      if (content) this.#answer.append(piece(content));
    }
    this.#drawn = count;
    const hasThought = this.#thought.hasChildNodes();
    this.#thought.parentElement.hidden = !hasThought;
    const frame = this.#steps[count - 1]?.frame;
    if (!frame) return;
    this.#draft.replaceChildren(...frame.spans.map(draftSpan));
    (hasThought && !this.#answer.hasChildNodes() ? this.#thought : this.#answer).append(this.#draft);
  }

  #seek(count) {
    // The slider would move under the pointer if the text above it shrank.
    const shrinks = count < this.#drawn && !this.#answer.style.minHeight;
    if (shrinks) this.#answer.style.minHeight = `${this.#answer.offsetHeight}px`;
    this.#draw(count);
    this.#slider.value = count;
    this.root.querySelector("output").textContent = `${count} / ${this.#steps.length}`;
  }

  #replay() {
    if (this.#drawn === this.#steps.length) this.#seek(0);
    this.#play.textContent = "Pause";
    this.#player = setInterval(() => {
      this.#seek(this.#drawn + 1);
      if (this.#drawn === this.#steps.length) this.#pause();
    }, REPLAY_STEP_MS);
  }

  #pause() {
    clearInterval(this.#player);
    this.#player = null;
    this.#play.textContent = "Replay";
  }

  #speed(seconds) {
    const rate = seconds > 0 ? this.#tokens / seconds : 0;
    return [
      [this.#tokens, "tokens"],
      [rate.toFixed(rate < 100 ? 1 : 0), "tokens/s"],
    ];
  }

  #showStats(stats, { finish_reason: reason }) {
    const figures = [...this.#speed(stats.generation_time), [stats.tokens_per_pass.toFixed(2), "tokens/pass"]];
    const steps = stats.diffusion_denoising_steps ?? stats.diffusion_denoise_nfe;
    if (steps) figures.push([steps, steps > 1 ? "denoising steps" : "denoising step"]);
    if (stats.draft_n) figures.push([`${Math.round((100 * stats.draft_n_accepted) / stats.draft_n)}%`, "of drafts kept"]);
    if (stats.cached_tokens) figures.push([stats.cached_tokens, "cached"]);
    if (reason === "length") figures.push(["", "cut short"]);
    this.#showFigures(figures);
  }

  #showFigures(figures) {
    const show = ([value, unit]) => element("span", {}, element("b", {}, String(value)), ` ${unit}`);
    this.root.querySelector(".figures").replaceChildren(...[[this.#method, ""], ...figures].map(show));
  }
}
