// The calls to the server.

import { byId } from "./dom.js";

async function call(path, init = {}) {
  const headers = { "Content-Type": "application/json" };
  if (byId("key").value) headers.Authorization = `Bearer ${byId("key").value.trim()}`;
  const response = await fetch(path, { ...init, headers });
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  throw Object.assign(new Error(body?.error?.message ?? `HTTP ${response.status}`), { status: response.status });
}

export async function fetchModel() {
  return (await (await call("v1/models")).json()).data[0];
}

// Yields the chunks of a chat completion, each with its drafts and the count of tokens so far.
export async function* streamReply(request, signal) {
  const body = JSON.stringify({
    ...request,
    stream: true,
    stream_options: { continuous_usage_stats: true },
    draft_frames: true,
  });
  const response = await call("v1/chat/completions", { method: "POST", body, signal });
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
