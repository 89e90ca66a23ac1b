// The methods that the page offers, and the request options that choose and tune each.

// A control is a request option: a number, or one of `choices`.
const DRAFT_CONTROLS = [
  { name: "draft_block_size", label: "Block size", min: 2 },
  { name: "draft_policy", label: "Policy", choices: ["auto", "fixed", "adaptive"] },
];
const STEPS_CONTROL = { name: "steps", label: "Max steps", min: 1 };

// Each method is spelt out in full, since the server and the checkpoint may have other defaults.
const drafting = (kind) => ({ generation_mode: "ar", draft_kind: kind });
const drafter = (kind, label, help) => ({ label, help, options: drafting(kind), controls: DRAFT_CONTROLS });

const CANVAS_DIFFUSION = {
  label: "Diffusion",
  help: "A canvas of tokens is denoised until it settles.",
  options: { generation_mode: "diffusion", diffusion_turbo: false },
  controls: [
    STEPS_CONTROL,
    { name: "diffusion_sampler", label: "Sampler", choices: ["entropy-bound", "confidence-threshold"] },
    { name: "block_length", label: "Max canvas", min: 1 },
  ],
};

// In order of preference.
const METHODS = {
  model: drafter("model", "Draft model", "A smaller model drafts some tokens, and one pass checks them."),
  dflash: drafter("dflash", "DFlash", "A small diffusion model drafts a block, and one pass checks it."),
  dflash2: drafter("dflash2", "DFlash 2", "A small diffusion model drafts a block, and one pass checks it."),
  dspark: drafter("dspark", "DSpark", "A small model drafts a block and says how sure it is, and one pass checks it."),
  eagle3: drafter("eagle3", "EAGLE-3", "A small model drafts from the hidden states, and one pass checks it."),
  mtp: drafter("mtp", "MTP", "Multi-token prediction layers draft, and one pass checks them."),
  self: drafter("self", "Self-draft", "The model drafts a block by diffusion, then checks it. Same text as plain."),
  diffusion: {
    label: "Diffusion",
    help: "Each block starts masked, and every pass fills in the tokens that the model is sure of.",
    options: { generation_mode: "diffusion" },
    controls: [
      { name: "block_length", label: "Block length", min: 1 },
      { name: "threshold", label: "Threshold", min: 0, max: 1, step: "any" },
    ],
  },
  turbo: {
    label: "Turbo",
    help: "Diffusion that freezes each token once it has settled.",
    options: { generation_mode: "diffusion", diffusion_turbo: true },
    controls: [STEPS_CONTROL, { name: "turbo_topk", label: "Top-k", min: 1 }],
  },
  ngram: drafter("ngram", "Lookup", "Drafts are looked up in earlier text, and one pass checks them."),
  plain: { label: "Plain", help: "One token per pass.", options: drafting("none"), controls: [] },
};

// The model's methods by name, with its usual one first.
export function methodsOf(model) {
  const offered = Object.entries(METHODS).filter(([name]) => model.methods.includes(name));
  if (!model.methods.includes("turbo")) return Object.fromEntries(offered);
  // DiffusionGemma denoises by default, whatever could draft for it.
  const others = offered.filter(([name]) => name !== "diffusion");
  return { diffusion: CANVAS_DIFFUSION, ...Object.fromEntries(others) };
}
