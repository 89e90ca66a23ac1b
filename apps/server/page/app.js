// Connects to the server, restores what was kept, and wires the controls to the chat.

import { fetchModel } from "./api.js";
import { Chat, pictures } from "./chat.js";
import { byId, onSubmit, showProblem, submitOnEnter } from "./dom.js";
import { methodsOf } from "./methods.js";
import { Settings } from "./settings.js";
import { load, save } from "./store.js";

let settings = null;
let chat = null;
let images = []; // Data URLs for the next message.

const hasMessage = () => byId("message").value.trim() !== "" || images.length > 0;

function showButtons() {
  const { isRunning, turns } = chat;
  byId("conversation").ariaBusy = String(isRunning);
  byId("send").hidden = byId("clear").disabled = isRunning;
  byId("stop").hidden = !isRunning;
  byId("again").disabled = isRunning || turns.length === 0;
  byId("race").disabled = isRunning || settings.method === settings.methods.plain || !(turns.length > 0 || hasMessage());
  byId("rewrite").disabled = isRunning || !chat.selectedSpan();
}

function setImages(urls) {
  images = urls;
  byId("attachments").replaceChildren(...pictures(images));
  showButtons();
}

function send(race) {
  if (chat.isRunning || !hasMessage() || !settings.check()) return;
  const field = byId("message");
  showProblem(null);
  chat.ask(field.value, images, race);
  field.value = "";
  field.dispatchEvent(new Event("input", { bubbles: true }));
  setImages([]);
}

// Keeps the end in view, unless the reader has scrolled up from it.
function followEnd() {
  const scroller = byId("scroller");
  let follows = true;
  let lastTop = 0;
  scroller.addEventListener("scroll", () => {
    const atEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 20;
    follows = atEnd || (follows && scroller.scrollTop >= lastTop);
    lastTop = scroller.scrollTop;
  });
  new ResizeObserver(() => follows && (scroller.scrollTop = scroller.scrollHeight)).observe(byId("conversation"));
}

function wireButtons() {
  const onClick = (id, action) => byId(id).addEventListener("click", action);
  onClick("stop", () => chat.stop());
  onClick("again", () => settings.check() && chat.answer(false));
  onClick("race", () => (hasMessage() ? send(true) : settings.check() && chat.answer(true)));
  onClick("rewrite", () => {
    const span = chat.selectedSpan();
    if (span && settings.check()) chat.rewrite(span);
  });
  byId("rewrite").addEventListener("mousedown", (event) => event.preventDefault()); // Keeps the selection.
  document.addEventListener("selectionchange", showButtons);
  onClick("clear", () => {
    chat.cut(0);
    setImages([]);
  });
  onClick("attach", () => byId("files").click());
  byId("files").addEventListener("change", ({ target }) => {
    for (const file of target.files) {
      const reader = new FileReader();
      reader.addEventListener("load", () => setImages([...images, reader.result]));
      reader.readAsDataURL(file);
    }
    target.value = "";
  });
}

// Each model has a chat and settings of its own, since a reply's tokens and methods mean nothing to another.
async function start(model) {
  const [chatKey, formKey] = [`chat ${model.id}`, `form ${model.id}`];
  const form = (await load(formKey)) ?? { settings: {}, marks: true, message: "" };
  const turns = (await load(chatKey)) ?? [];
  byId("model-name").textContent = model.id;
  byId("model-facts").textContent = `${model.device}\nContext of ${model.max_model_len.toLocaleString()} tokens`;
  byId("marks").checked = form.marks;
  byId("message").value ||= form.message;
  settings = new Settings(methodsOf(model), form.settings);
  chat = new Chat(settings, turns, () => {
    save(chatKey, chat.turns);
    showButtons();
  });
  document.addEventListener("input", ({ target }) => {
    if (target.closest("#conversation")) return;
    save(formKey, { settings: settings.values, marks: byId("marks").checked, message: byId("message").value });
    showButtons();
  });
  byId("rewrite").hidden = !settings.methods.diffusion;
  byId("race").hidden = !settings.methods.plain;
  byId("attach").hidden = !model.takes_images;
  byId("send").disabled = false;
  wireButtons();
  showButtons();
  followEnd();
}

// The key is kept only as long as the tab, and only once the server has taken it.
async function connect() {
  const key = byId("key");
  byId("unlock").inert = true;
  try {
    const model = await fetchModel();
    byId("unlock").hidden = true;
    showProblem(null);
    await start(model);
    if (key.value) sessionStorage.setItem("key", key.value);
  } catch (error) {
    Object.assign(byId("unlock"), { hidden: error.status !== 401, inert: false });
    showProblem(error.status === 401 && !key.value ? "Enter this server's API key." : error.message);
  }
}

try {
  byId("key").value = sessionStorage.getItem("key") ?? "";
} catch {
  // The browser stores nothing for this site, which `load` reports.
}
onSubmit(byId("unlock"), connect);
onSubmit(byId("composer"), () => chat && send(false));
submitOnEnter(byId("message"));
connect();
