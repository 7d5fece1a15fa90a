// A chat in which each reply says how much of its prompt the cache supplied.

import { Refusal, call, events, replicaOf } from "./api.js";
import { bar, bold, byId, count, duration, element } from "./view.js";

const SAMPLING = { max_tokens: 256, temperature: 0.2 }; // at the default of 1, small models ramble
const END_PIXELS = 2; // scrollTop has fractions, and the heights are rounded

/** `refresh` is called when the rest of the page has something new to show, with the replica that has it. */
export function startChat(refresh) {
  const [turns, input, sendButton, stopButton] = ["turns", "message", "send", "stop"].map(byId);
  let messages = []; // exactly the turns that are shown
  let running = null; // the controller of the reply that is being written

  async function send(content) {
    const [history, controller] = [messages, new AbortController()];
    const question = { role: "user", content };
    const reply = { message: { role: "assistant", content: "" } };
    const texts = { reasoning_content: element("p", "faint"), content: element("p") };
    const asked = element("div", "turn user", element("p", "", content));
    const answered = element("div", "turn assistant", texts.content);
    turns.querySelector(".withdrawn")?.remove();
    turns.append(asked, answered);
    turns.scrollTop = turns.scrollHeight;
    setRunning(controller);
    let ending;
    try {
      for await (const [field, piece] of stream([...history, question], reply, controller.signal)) {
        if (!answered.textContent) refresh(reply.replica);
        if (!texts[field].parentNode) answered.prepend(texts[field]);
        append(texts[field], piece);
      }
      ending = [...cutNote(reply), receipt(reply)];
    } catch (error) {
      const reason = error instanceof Refusal ? error.message : "the server did not finish its reply.";
      ending = [controller.signal.aborted ? element("small", "", "Stopped.") : element("small", "bad", bold("Failed: "), reason)];
    }
    if (history !== messages) return; // a new chat has begun
    if (reply.usage || answered.textContent) {
      history.push(question, reply.message);
      append(answered, ...ending);
    } else {
      asked.remove();
      answered.remove();
      input.value = [content, input.value].filter(Boolean).join("\n");
      append(turns, element("div", "withdrawn", ...ending, element("small", "", "Your message is back in the box.")));
    }
    setRunning(null);
    refresh();
  }

  /** Keeps the end in view, unless the reader has scrolled away from it. */
  function append(parent, ...children) {
    const isAtEnd = turns.scrollHeight - turns.clientHeight - turns.scrollTop < END_PIXELS;
    parent.append(...children);
    if (isAtEnd) turns.scrollTop = turns.scrollHeight;
  }

  function setRunning(controller) {
    running = controller;
    stopButton.hidden = !controller;
    sendButton.ariaDisabled = turns.ariaBusy = String(Boolean(controller));
  }

  byId("composer").addEventListener("submit", (event) => {
    event.preventDefault();
    const content = input.value.trim();
    if (running || !content) return;
    input.value = "";
    send(content);
  });
  // A refused message can be back in the box before a double click's second half.
  sendButton.addEventListener("click", (event) => event.detail > 1 && event.preventDefault());
  stopButton.addEventListener("click", () => {
    running.abort();
    input.focus();
  });
  input.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    input.form.requestSubmit();
  });
  byId("new-chat").addEventListener("click", () => {
    running?.abort();
    setRunning(null);
    messages = [];
    turns.replaceChildren();
    input.focus();
  });
}

/** Yields each piece of text after its field's name, and fills `reply` in as it goes. */
async function* stream(messages, reply, signal) {
  const body = { messages, ...SAMPLING, stream: true, stream_options: { include_usage: true } };
  const start = performance.now();
  const response = await call("v1/chat/completions", { body, signal });
  reply.replica = replicaOf(response);
  for await (const chunk of events(response)) {
    if (chunk.error) throw new Refusal(500, chunk.error);
    reply.usage = chunk.usage ?? reply.usage;
    const [choice] = chunk.choices;
    if (!choice) continue;
    reply.waitSeconds ??= (performance.now() - start) / 1000;
    reply.finishReason = choice.finish_reason;
    for (const field of ["reasoning_content", "content"].filter((field) => choice.delta[field])) {
      reply.message[field] = (reply.message[field] ?? "") + choice.delta[field];
      yield [field, choice.delta[field]];
    }
  }
}

function cutNote({ finishReason, usage }) {
  if (finishReason !== "length") return [];
  const why = usage.completion_tokens < SAMPLING.max_tokens ? "the context is full" : "this box asks for no more";
  return [element("small", "cut", bold(`Cut off after ${count(usage.completion_tokens)} tokens:`), ` ${why}.`)];
}

function receipt({ usage, waitSeconds, replica }) {
  const [asked, cached] = [usage.prompt_tokens, usage.prompt_tokens_details.cached_tokens];
  const words = [
    bold(`${count(cached)} of ${count(asked)}`),
    ` prompt tokens cached · first token in ${duration(waitSeconds)}`,
    replica && ` · replica ${replica}`,
  ];
  return element("div", "receipt", bar({ pool: cached, computed: asked - cached }, asked), element("small", "", ...words));
}
