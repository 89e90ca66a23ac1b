// The conversation: what was said, and the requests that add to it or change it.
//
// A turn is {text, images, rows}. Each row is one try at an answer: a list of one reply, or of the two of a race.

import { streamReply } from "./api.js";
import { byId, copyButton, edit, element, fromTemplate, showProblem } from "./dom.js";
import { newReply, ReplyView, textOf } from "./reply.js";

export const pictures = (urls) => urls.map((src) => element("img", { src, alt: "Attached image" }));

const randomNumber = () => crypto.getRandomValues(new Uint32Array(1))[0];

function questionOf({ text, images }) {
  const parts = images.map((url) => ({ type: "image_url", image_url: { url } }));
  return { role: "user", content: parts.length > 0 ? [...parts, { type: "text", text }] : text };
}

// The chat goes on from a turn's last good reply. A turn with none is left out, since it would be refused again.
function messagesOf(turn) {
  const reply = turn.rows.flat().findLast((reply) => !reply.problem && textOf(reply));
  if (!reply) return [];
  const reasoning = textOf(reply, "reasoning") || undefined;
  return [questionOf(turn), { role: "assistant", content: textOf(reply), reasoning_content: reasoning }];
}

function verdictOf([plain, rival]) {
  if (![plain, rival].every((reply) => reply?.stats?.generation_tps > 0 && !reply.isChanged)) return [];
  const ratio = rival.stats.generation_tps / plain.stats.generation_tps;
  const same = ["reasoning", "content"].every((part) => textOf(plain, part) === textOf(rival, part));
  const rest = ` the speed of plain decoding, with ${same ? "the same text" : "a text of its own"}.`;
  return [`${rival.label} ran at `, element("b", {}, `${ratio.toFixed(2)}×`), rest];
}

export class Chat {
  #settings;
  #onChange;
  #running = null; // The AbortController of the replies being streamed.
  #shown = new WeakMap(); // From a reply's element to {view, turn, row}.

  // `onChange` is called when the turns have changed, and when replies start or end.
  constructor(settings, turns, onChange) {
    this.turns = turns;
    this.#settings = settings;
    this.#onChange = onChange;
    for (const turn of turns) {
      this.#showQuestion(turn);
      for (const row of turn.rows) this.#showRow(turn, row).views.forEach((view) => view.finish());
    }
  }

  get isRunning() {
    return this.#running !== null;
  }

  ask(text, images, race) {
    this.turns.push({ text, images, rows: [] });
    this.#showQuestion(this.turns.at(-1));
    this.answer(race);
  }

  // Answers the last question, or does so again.
  async answer(race) {
    const turn = this.turns.at(-1);
    const { method, methods } = this.#settings;
    const entrants = race ? [methods.plain, method] : [method];
    // Racers share a seed, but no cache: lookup would otherwise draft the second reply from the first.
    const seed = randomNumber();
    const requests = entrants.map((entrant) => ({
      ...(race && { seed, cache_salt: `race ${randomNumber()}` }),
      ...this.#request(turn, entrant),
    }));
    const row = entrants.map(({ label }) => newReply(label));
    const { views, showVerdict } = this.#showRow(turn, row);
    byId("scroller").scrollTop = byId("scroller").scrollHeight;
    await this.#run(async () => {
      for (const [i, view] of views.entries()) await this.#stream(view, requests[i]);
      turn.rows.push(row);
      showVerdict();
    });
  }

  stop() {
    this.#running.abort();
  }

  // Forgets the turns from `index` on.
  cut(index) {
    this.turns.splice(index);
    [...byId("conversation").children].slice(index).forEach((section) => section.remove());
    this.#onChange();
  }

  // The reply that holds the selection, with the options that have the selected tokens written again.
  selectedSpan() {
    if (!this.#settings.methods.diffusion || getSelection().isCollapsed) return null;
    const range = getSelection().getRangeAt(0);
    const start = range.startContainer;
    const shown = this.#shown.get((start instanceof Element ? start : start.parentElement)?.closest(".reply"));
    const options = shown?.view.canvasAround(range);
    return options && { shown, options };
  }

  async rewrite({ shown, options }) {
    const { method, methods } = this.#settings;
    const denoiser = method.options.generation_mode === "diffusion" ? method : methods.diffusion;
    // Without a temperature the same words would come back, and LLaDA2.2's editing would move the pinned tokens.
    const request = { temperature: 1, ...this.#request(shown.turn, denoiser), ...options, editing_threshold: null };
    const view = this.#makeView(shown.turn, shown.row, newReply(denoiser.label));
    shown.view.root.replaceWith(view.root);
    await this.#run(async () => {
      await this.#stream(view, request);
      showProblem(view.reply.problem);
      view.root.replaceWith(shown.view.root);
      if (view.reply.stats) this.#replace(shown, view);
    });
  }

  #request(turn, method) {
    const earlier = this.turns.slice(0, this.turns.indexOf(turn)).flatMap(messagesOf);
    return {
      ...this.#settings.options(method),
      ...(this.#settings.methods.diffusion && { logprobs: true, return_token_ids: true }), // Rewriting needs tokens.
      messages: [...this.#settings.openingMessages, ...earlier, questionOf(turn)],
    };
  }

  async #run(work) {
    this.#running = new AbortController();
    this.#onChange();
    try {
      await work();
    } finally {
      this.#running = null;
      this.#onChange();
    }
  }

  async #stream(view, request) {
    try {
      for await (const chunk of streamReply(request, this.#running.signal)) view.add(chunk);
    } catch (error) {
      if (error.name !== "AbortError") view.reply.problem = error.message;
    }
    view.finish();
  }

  #showQuestion(turn) {
    const section = fromTemplate("turn");
    const asked = section.querySelector(".asked");
    section.querySelector(".question").append(...pictures(turn.images), turn.text);
    section.querySelector(".tools").prepend(copyButton(() => turn.text));
    section.querySelector(".edit").addEventListener("click", () =>
      edit(asked, turn.text, "Send", (text) => {
        if (this.isRunning || !(text.trim() || turn.images.length > 0) || !this.#settings.check()) return false;
        this.cut(this.turns.indexOf(turn));
        this.ask(text, turn.images, false);
        return true;
      }),
    );
    byId("conversation").append(section);
  }

  #showRow(turn, row) {
    const views = row.map((reply) => this.#makeView(turn, row, reply));
    const verdict = element("p", { className: "verdict" });
    const showVerdict = () => verdict.replaceChildren(...verdictOf(row));
    const lanes = views.map(({ root }) => element("div", { className: "lane" }, root));
    const className = row.length > 1 ? "race" : "";
    byId("conversation").lastElementChild.append(element("div", { className }, ...lanes, verdict));
    showVerdict();
    return { views, showVerdict };
  }

  #makeView(turn, row, reply) {
    const view = new ReplyView(reply, () =>
      edit(view.root, textOf(reply), "Save", (text) => {
        if (this.isRunning || !text.trim()) return false;
        if (text === textOf(reply)) return true;
        this.#replace({ view, row }, this.#makeView(turn, row, newReply("Edited", text)).finish());
        this.#onChange();
        return true;
      }),
    );
    this.#shown.set(view.root, { view, turn, row });
    return view;
  }

  // A reply that was changed is not the one that raced, so a race loses its verdict.
  #replace({ view, row }, replacement) {
    row[row.indexOf(view.reply)] = Object.assign(replacement.reply, { isChanged: true });
    view.root.closest(".race")?.querySelector(".verdict").replaceChildren();
    view.root.replaceWith(replacement.root);
  }
}
