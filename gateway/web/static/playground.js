// The playground: a chat, or plain completion for a model that has no chat template.

import { stream } from "./api.js";
import { byId, element, say } from "./dom.js";
import { Reply } from "./reply.js";

const MODES = {
  chat: {
    path: "v1/chat/completions",
    hint: "Every token of the reply goes round the swarm.",
    placeholder: "Send a message",
    ideas: ["Why is the sky blue?", "Write a haiku about bees", "Write a Python function that reverses a string"],
  },
  completion: {
    path: "v1/completions",
    hint: "This model has no chat template, so it continues your text.",
    placeholder: "Start a text",
    ideas: ["The sky is blue because", "def fibonacci(n):"],
  },
  none: { hint: "The gateway offers no model yet.", placeholder: "Waiting for a model", ideas: [] },
};
const [form, prompt, picker, transcript] = ["ask", "prompt", "model", "transcript"].map(byId);

let models = [];
let history = [];
let running = null;

export function offerModels(offered) {
  const chosen = picker.value;
  models = offered;
  // Names go without their owners, to fit a phone, unless two would then be the same.
  const short = models.map(({ id }) => id.split("/").at(-1));
  const distinct = new Set(short).size === short.length;
  picker.replaceChildren(
    ...models.map(({ id }, at) => new Option(distinct ? short[at] : id, id, false, id === chosen)),
  );
  showMode();
}

function currentMode() {
  const model = models[picker.selectedIndex];
  return MODES[!model ? "none" : model.chat ? "chat" : "completion"];
}

function showMode() {
  const mode = currentMode();
  say(byId("hint"), mode.hint);
  prompt.placeholder = mode.placeholder;
  picker.hidden = byId("send").disabled = mode === MODES.none;
  byId("system").parentElement.hidden = mode !== MODES.chat;
  byId("ideas").replaceChildren(...mode.ideas.map(idea));
}

function idea(text) {
  const button = element("button.quiet", text);
  button.addEventListener("click", () => {
    setPrompt(text);
    form.requestSubmit();
  });
  return button;
}

function sampling() {
  const given = [...new FormData(form)].filter(([, value]) => value !== "");
  return Object.fromEntries(given.map(([name, value]) => [name, Number(value)]));
}

function showSampling() {
  for (const slider of form.querySelectorAll("[type=range]")) slider.previousElementSibling.value = slider.value;
  const { temperature, top_p: topP } = sampling();
  byId("sampling-summary").textContent = temperature ? `temperature ${temperature}, top-p ${topP}` : "greedy";
}

function setPrompt(text) {
  prompt.value = text;
  fitPrompt();
}

function fitPrompt() {
  prompt.style.height = "";
  if (prompt.value) prompt.style.height = `${prompt.scrollHeight}px`;
}

function setRunning(controller) {
  running = controller;
  byId("send").hidden = running !== null;
  byId("stop").hidden = running === null;
  transcript.ariaBusy = running !== null; // Or a screen reader would announce every token.
}

/** Stays at the end of the transcript, unless the reader has scrolled back. */
function following(change) {
  const atEnd = transcript.scrollHeight - transcript.scrollTop - transcript.clientHeight < 40;
  change();
  if (atEnd) transcript.scrollTop = transcript.scrollHeight;
}

async function send(text) {
  const mode = currentMode();
  const [turns, question] = [history, { role: "user", content: text }];
  const system = byId("system").value.trim();
  const messages = [...(system ? [{ role: "system", content: system }] : []), ...turns, question];
  const body = {
    model: picker.value,
    ...(mode === MODES.chat ? { messages } : { prompt: text }),
    ...sampling(),
    stream: true,
    stream_options: { include_usage: true },
  };
  const [reply, controller] = [new Reply(), new AbortController()];
  transcript.append(element("div.message.user", text), reply.element);
  transcript.scrollTop = transcript.scrollHeight;
  setPrompt("");
  setRunning(controller);
  let problem = "";
  try {
    for await (const event of stream(mode.path, body, controller.signal)) following(() => reply.add(event));
  } catch (error) {
    if (!controller.signal.aborted) problem = error.message;
  }
  setRunning(null);
  following(() => reply.end(controller.signal.aborted, problem));
  // Templates want turns that alternate, so a question that got no answer is not kept. It goes back in the box.
  if (reply.text && mode === MODES.chat) turns.push(question, { role: "assistant", content: reply.text });
  if (problem && !reply.text && !prompt.value) setPrompt(text);
}

form.addEventListener("submit", (event) => {
  event.preventDefault();
  if (!running && models.length && prompt.value.trim()) send(prompt.value);
});
form.addEventListener("input", showSampling);
form.addEventListener("invalid", () => (byId("sampling").open = true), true);
prompt.addEventListener("input", fitPrompt);
prompt.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  form.requestSubmit();
});
picker.addEventListener("change", showMode);
byId("stop").addEventListener("click", () => {
  running?.abort();
  prompt.focus({ preventScroll: true });
});
byId("clear").addEventListener("click", () => {
  running?.abort();
  history = [];
  transcript.replaceChildren();
});
showMode();
showSampling();
