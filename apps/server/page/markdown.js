// A model's Markdown as elements. marked and Prism only parse: the elements are made here from their tokens,
// so no string ever becomes markup. Each text node knows its place in the source, which is how the tokens of one pass
// are marked and a selection is traced back to tokens.

import { copyButton, element } from "./dom.js";
import { Lexer, Tokenizer } from "./marked.js";
import Prism from "./prism.js";

// Rules that never match leave HTML as ordinary text.
class TokenizerWithoutHtml extends Tokenizer {
  html() {}
  tag() {}
}

const SAFE_LINK = /^(https?|mailto):/i;
const CONTAINERS = { paragraph: "p", blockquote: "blockquote", strong: "strong", em: "em", del: "del" };
// The elements that a draft may continue.
const OPEN_ENDED = "p, ul, ol, li, blockquote, h1, h2, h3, h4, h5, h6, figure.unfinished, pre, pre > code";
const ENTITIES = { "&amp;": "&", "&lt;": "<", "&gt;": ">", "&quot;": '"', "&#39;": "'" };
// marked turns the tabs that begin a line into spaces, even in code, so there a noncharacter stands in for them.
const FENCED_CODE = /^ *(`{3,}|~{3,}).*\n[^]*?(?:^ *\1|(?![^]))/gm;
const HIDDEN_TAB = "\ufdd0";
// Names that models use and Prism lacks.
const LANGUAGES = { "c++": "cpp", "c#": "csharp", console: "shell-session", golang: "go", rs: "rust", zsh: "bash" };

const offsets = new WeakMap(); // From a text node to its offset in the source.

function parse(source) {
  try {
    return Lexer.lex(source, { gfm: true, tokenizer: new TokenizerWithoutHtml() });
  } catch {
    // It nests too deeply for the stack.
    return [{ type: "paragraph", raw: source, tokens: [{ type: "text", raw: source }] }];
  }
}

// marked escapes a token's text for HTML.
const unescaped = (text) => text.replace(/&(amp|lt|gt|quot|#39);/g, (entity) => ENTITIES[entity]);
const withTabs = (text) => text.replaceAll(HIDDEN_TAB, "\t");

// Makes the elements of one top-level block. marked gives no positions, but the text of its tokens comes in the order
// of the source, less indentation and markers, so each line is looked for after the one before.
class BlockBuilder {
  #source;
  #start;
  #bursts;
  #cursor = 0;

  constructor(source, start, bursts) {
    this.#source = withTabs(source);
    this.#start = start;
    this.#bursts = bursts.filter((burst) => burst.end > start && burst.start < start + source.length);
  }

  build(token) {
    switch (token.type) {
      case "space":
      case "def":
        return [];
      case "hr":
      case "br":
        return [element(token.type, {})];
      case "heading":
        return [element(`h${token.depth}`, {}, ...this.#children(token))];
      case "escape":
        return this.#text(token.raw.slice(1));
      case "codespan":
        return [element("code", {}, ...this.#text(unescaped(token.text)))];
      case "code":
        return [this.#code(token)];
      case "list":
        return [this.#list(token)];
      case "table":
        return [this.#table(token)];
      case "link":
      case "image":
        return this.#link(token);
      default: {
        const tag = CONTAINERS[token.type];
        return tag ? [element(tag, {}, ...this.#children(token))] : this.#children(token);
      }
    }
  }

  #children({ tokens, raw }) {
    return tokens ? tokens.flatMap((token) => this.build(token)) : this.#text(raw);
  }

  // Moves the cursor past `text`, and gives the place where that begins, or -1.
  #pass(text) {
    const at = this.#source.indexOf(text, this.#cursor);
    if (at >= 0) this.#cursor = at + text.length;
    return at;
  }

  #text(text) {
    return withTabs(text).split(/(?<=\n)/).flatMap((line) => {
      const at = this.#pass(line);
      return at < 0 ? [line] : this.#marked(line, this.#start + at);
    });
  }

  // Cuts a line that begins at `start` wherever a burst begins or ends.
  #marked(line, start) {
    const end = start + line.length;
    const nodes = [];
    let taken = start;
    const take = (until) => {
      const node = new Text(line.slice(taken - start, until - start));
      offsets.set(node, taken);
      taken = until;
      return node;
    };
    for (const burst of this.#bursts.filter((burst) => burst.end > start && burst.start < end)) {
      if (burst.start > taken) nodes.push(take(burst.start));
      const properties = { className: burst.odd ? "burst odd" : "burst", title: `${burst.tokens} tokens` };
      nodes.push(element("span", properties, take(Math.min(burst.end, end))));
    }
    if (taken < end) nodes.push(take(end));
    return nodes;
  }

  // An image is shown as a link, since loading it would tell another site whatever the model put in its address.
  #link(token) {
    const before = this.#cursor;
    this.#pass(token.raw);
    const after = this.#cursor;
    this.#cursor = before;
    const href = unescaped(token.href);
    const safe = SAFE_LINK.test(href);
    let children;
    if (!safe || !token.text) children = this.#text(token.raw);
    else if (token.raw.startsWith("[")) children = this.#children(token);
    else children = this.#text(unescaped(token.text)); // An image's description, or a bare address.
    this.#cursor = Math.max(this.#cursor, after);
    const properties = { href, title: href, target: "_blank", rel: "noopener noreferrer" };
    return safe ? [element("a", properties, ...children)] : children;
  }

  #list({ ordered, start, items }) {
    const entries = items.map((item) => {
      this.#pass(item.raw.trim().split(/\s/, 1)[0]);
      // In a loose list, marked leaves paragraphs to its renderer.
      const blocks = item.tokens.map((token) => (token.type === "text" ? { ...token, type: "paragraph" } : token));
      const children = this.#children({ tokens: blocks });
      if (item.task) children[0]?.prepend(item.checked ? "☑ " : "☐ ");
      return element("li", {}, ...children);
    });
    return ordered ? element("ol", { start }, ...entries) : element("ul", {}, ...entries);
  }

  #table({ header, rows, align }) {
    const row = (tag, cells) =>
      element("tr", {}, ...cells.map((cell, i) => element(tag, { className: align[i] ?? "" }, ...this.#children(cell))));
    return element("table", {}, row("th", header), ...rows.map((cells) => row("td", cells)));
  }

  #code({ raw, text, lang = "", codeBlockStyle }) {
    const fenced = codeBlockStyle !== "indented";
    if (fenced) this.#pass(raw.trimStart().split(/(?<=\n)/, 1)[0]);
    const [language] = lang.split(/\s/, 1);
    const name = language.toLowerCase();
    const grammar = Prism.languages[LANGUAGES[name] ?? name];
    const code = withTabs(text);
    const nodes = this.#highlighted(typeof grammar === "object" ? Prism.tokenize(code, grammar) : code);
    const caption = element("figcaption", {}, element("span", {}, language), copyButton(() => code));
    const className = fenced && /\n\s*(```|~~~)[`~]*\s*$/.test(raw) ? "" : "unfinished";
    return element("figure", { className }, caption, element("pre", {}, element("code", {}, ...nodes)));
  }

  // `content` is a string, one of Prism's tokens, or a list of both.
  #highlighted(content) {
    if (typeof content === "string") return this.#text(content);
    if (Array.isArray(content)) return content.flatMap((part) => this.#highlighted(part));
    const className = [content.type, content.alias ?? []].flat().map((kind) => `code-${kind}`).join(" ");
    return [element("span", { className }, ...this.#highlighted(content.content))];
  }
}

// An element that shows a text which grows, or is wound back.
export class Prose {
  #blocks = []; // What is shown: {key, nodes}.
  #draft = element("span", { className: "draft" });

  constructor(root) {
    this.root = root;
  }

  // A burst is text that came from one pass: {start, end, tokens, odd}. `draft` holds nodes to show after the text.
  // Blocks that are as they were stay on the page, and so keep their selection and how far they are scrolled.
  show(text, bursts, draft) {
    this.#draft.remove();
    const source = text
      .replaceAll("\r\n", " \n") // As marked would, but at the same length.
      .replaceAll("\r", "\n")
      .replace(FENCED_CODE, (block) => block.replaceAll("\t", HIDDEN_TAB));
    const tokens = parse(source);
    let cursor = 0;
    let kept = 0;
    for (const token of tokens) {
      const raw = token.raw.trim();
      const found = source.indexOf(raw, cursor);
      const start = Math.max(found, cursor);
      if (found >= 0) cursor = found + raw.length;
      const key = JSON.stringify([start, token]);
      if (this.#blocks[kept]?.key !== key) {
        this.#dropFrom(kept);
        const nodes = new BlockBuilder(source.slice(start, start + token.raw.length), start, bursts).build(token);
        this.#blocks.push({ key, nodes });
        this.root.append(...nodes);
      }
      kept += 1;
    }
    this.#dropFrom(kept);
    if (draft.length > 0) this.#showDraft(draft, source);
  }

  // The part of the source that `range` covers, as [start, end]. Null if it covers none.
  spanOf(range) {
    let span = null;
    const walker = document.createTreeWalker(this.root, NodeFilter.SHOW_TEXT);
    while (walker.nextNode()) {
      const node = walker.currentNode;
      if (!offsets.has(node) || !range.intersectsNode(node)) continue;
      const start = offsets.get(node) + (node === range.startContainer ? range.startOffset : 0);
      const end = offsets.get(node) + (node === range.endContainer ? range.endOffset : node.length);
      if (start < end) span = [span?.[0] ?? start, end];
    }
    return span;
  }

  #dropFrom(index) {
    for (const { nodes } of this.#blocks.splice(index)) nodes.forEach((node) => node.remove());
  }

  #showDraft(draft, source) {
    let place = this.root;
    while (place.lastElementChild?.matches(OPEN_ENDED)) place = place.lastElementChild;
    if (source.endsWith("\n\n") && !place.matches("code")) place = this.root;
    this.#draft.replaceChildren(source.endsWith("\n") && place !== this.root ? "\n" : "", ...draft);
    place.append(this.#draft);
  }
}
