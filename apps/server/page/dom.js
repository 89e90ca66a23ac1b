// Small helpers for the document.

const COPIED_MS = 1500;

export const byId = (id) => document.getElementById(id);

export const fromTemplate = (id) => byId(id).content.firstElementChild.cloneNode(true);

// Strings among `children` become text nodes, never markup.
export function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

export function showProblem(message, place = byId("problem")) {
  Object.assign(place, { textContent: message ?? "", hidden: !message });
}

// Browsers keep the Clipboard API from pages on plain HTTP, which is how a phone reaches a server on its network.
async function copy(text) {
  if (navigator.clipboard) return navigator.clipboard.writeText(text);
  const field = element("textarea", { className: "offscreen", value: text, readOnly: true });
  document.body.append(field);
  field.select();
  const copied = document.execCommand("copy");
  field.remove();
  if (!copied) throw new Error("The browser refused to copy.");
}

export function copyButton(getText) {
  const button = element("button", { type: "button", className: "quiet copy" }, "Copy");
  button.addEventListener("click", async () => {
    button.textContent = await copy(getText()).then(() => "Copied", () => "Not copied");
    setTimeout(() => (button.textContent = "Copy"), COPIED_MS);
  });
  return button;
}

// Enter submits the field's form, except with Shift, and on a touch screen, where it is the only way to break a line.
export function submitOnEnter(field) {
  field.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing || matchMedia("(pointer: coarse)").matches) return;
    event.preventDefault();
    field.form.requestSubmit();
  });
}

export function onSubmit(form, action) {
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    action();
  });
}

// Shows an editor in place of `shown`, until it is cancelled or `accept` takes its text by returning true.
export function edit(shown, text, verb, accept) {
  const form = fromTemplate("editor");
  const field = form.querySelector("textarea");
  const close = () => {
    form.remove();
    shown.hidden = false;
  };
  form.querySelector(".primary").textContent = verb;
  form.addEventListener("reset", close);
  form.addEventListener("keydown", ({ key }) => key === "Escape" && close());
  onSubmit(form, () => accept(field.value) && close());
  submitOnEnter(field);
  shown.hidden = true;
  shown.after(form);
  field.value = text;
  field.focus();
}
