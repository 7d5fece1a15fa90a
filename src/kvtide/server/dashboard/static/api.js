// Calls to the server. Every URL is relative, so the page also works under a proxy's prefix.

const STORED_KEY = "kvtide-api-key";

/** The server answered, and said no. */
export class Refusal extends Error {
  constructor(status, error) {
    super(error?.message ?? `status ${status}`);
    this.status = status;
    this.param = error?.param;
  }
}

/** A browser may forbid storage; the value then lasts as long as the page. */
export function setting(storage, name) {
  let value = null;
  try {
    value = window[storage].getItem(name);
  } catch {}
  return {
    get: () => value,
    set(given) {
      value = given;
      try {
        window[storage].setItem(name, given);
      } catch {}
    },
  };
}

export const apiKey = setting("sessionStorage", STORED_KEY);

/** Null from a server that has no replicas. */
export const replicaOf = (response) => response.headers.get("x-kvtide-replica");

export async function call(path, { query = {}, body, signal }) {
  const headers = body ? { "Content-Type": "application/json" } : {};
  // A header holds bytes, and the server compares those of UTF-8.
  if (apiKey.get()) headers.Authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(apiKey.get()))}`;
  const search = new URLSearchParams(Object.entries(query).filter(([, value]) => value !== null));
  const url = search.size ? `${path}?${search}` : path;
  const method = body ? "POST" : "GET";
  const response = await fetch(url, { method, headers, signal, body: body && JSON.stringify(body) });
  if (response.ok) return response;
  const problem = await response.json().catch(() => null); // a proxy answers in HTML
  throw new Refusal(response.status, problem?.error);
}

/** The objects of a stream of server-sent events. It throws if the stream breaks off. */
export async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let pending = "";
  let isComplete = false;
  for (let read; !(read = await reader.read()).done; ) {
    const frames = (pending + read.value).split("\n\n");
    pending = frames.pop();
    for (const frame of frames) {
      if (frame === "data: [DONE]") isComplete = true;
      else if (frame.startsWith("data: ")) yield JSON.parse(frame.slice("data: ".length));
    }
  }
  if (!isComplete) throw new Error("the stream broke off");
}
