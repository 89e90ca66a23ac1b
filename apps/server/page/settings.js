// The form of settings, and the request options that it stands for.

import { byId, element } from "./dom.js";

const form = byId("settings");

function control({ name, label, choices, ...limits }) {
  const input = choices
    ? element("select", { name }, new Option("default", ""), ...choices.map((text) => new Option(text, `"${text}"`)))
    : element("input", { name, type: "number", placeholder: "default", ...limits });
  return element("label", {}, label, input);
}

// On a narrow screen the settings cover the chat, and so are usually folded away.
function unfold(unfolded) {
  byId("unfold").ariaExpanded = String(unfolded);
  byId("unfold").textContent = unfolded ? "Done" : "Settings";
}

export class Settings {
  // `saved` is what `values` gave on an earlier visit, when the server may have had other methods.
  constructor(methods, saved) {
    this.methods = methods;
    const names = Object.keys(methods);
    const chosen = names.includes(saved.method) ? saved.method : names[0];
    for (const value of names) {
      const oninput = () => this.#showMethod();
      const radio = element("input", { type: "radio", name: "method", value, checked: value === chosen, oninput });
      byId("methods").append(element("label", {}, radio, methods[value].label));
    }
    this.#showMethod();
    for (const input of form.querySelectorAll("[name]:not([type=radio])")) input.value = saved[input.name] ?? "";
    byId("unfold").addEventListener("click", () => unfold(byId("unfold").ariaExpanded !== "true"));
    form.hidden = byId("unfold").hidden = false;
  }

  get values() {
    return Object.fromEntries(new FormData(form));
  }

  get method() {
    return this.methods[this.values.method];
  }

  get openingMessages() {
    const content = byId("system").value;
    return content ? [{ role: "system", content }] : [];
  }

  // Points at a wrong value, if there is one.
  check() {
    if (!form.checkValidity()) unfold(true);
    return form.reportValidity();
  }

  // The controls of the chosen method apply to no other. The values of the selects are JSON.
  options(method) {
    const options = { ...method.options };
    for (const input of form.querySelectorAll("[type=number], select")) {
      if (method !== this.method && byId("method-options").contains(input)) continue;
      if (input.value) options[input.name] = input.type === "number" ? input.valueAsNumber : JSON.parse(input.value);
    }
    return options;
  }

  #showMethod() {
    byId("method-help").textContent = this.method.help;
    byId("method-options").replaceChildren(...this.method.controls.map(control));
  }
}
