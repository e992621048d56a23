// One reply as it streams in: its reasoning, its text, and how it ended.

import { count, element, number, say, update } from "./dom.js";

export class Reply {
  text = "";
  #reasoning = element("p");
  #thinking = element("details.thinking", element("summary", "Reasoning"), this.#reasoning);
  #body = element("div.text");
  #askedAt = performance.now();
  #firstAt = null;
  #usage = null;
  #finish = null;
  element = element("div.message.assistant.writing", this.#thinking, this.#body);

  constructor() {
    this.#thinking.hidden = true;
  }

  add({ choices, usage }) {
    const { delta, text = delta?.content, finish_reason: finish } = choices[0] ?? {};
    this.#usage = usage ?? this.#usage;
    this.#finish = finish ?? this.#finish;
    if (text || delta?.reasoning_content) this.#firstAt ??= performance.now();
    if (delta?.reasoning_content) {
      this.#reasoning.append(delta.reasoning_content);
      this.#thinking.hidden = false;
    }
    if (text) {
      this.text += text;
      update(this.#body, withCodeBlocks(this.text));
    }
  }

  end(stopped, problem) {
    const [notice, facts] = [element("p.notice"), element("p.facts")];
    notice.role = "alert";
    say(notice, problem);
    say(facts, stopped ? "Stopped" : this.#facts().join(" · "));
    this.element.classList.remove("writing");
    this.element.append(notice, facts);
  }

  #facts() {
    if (!this.#usage) return [];
    const tokens = this.#usage.completion_tokens;
    const cached = this.#usage.prompt_tokens_details?.cached_tokens;
    const seconds = (performance.now() - this.#firstAt) / 1000;
    return [
      count(tokens, "token"),
      this.#firstAt && tokens > 1 && `${number((tokens - 1) / seconds, 1)} tok/s`,
      this.#firstAt && `first in ${number((this.#firstAt - this.#askedAt) / 1000, 2)} s`,
      cached && `${number(cached)} cached`,
      this.#finish === "length" && "cut at the token limit",
    ].filter(Boolean);
  }
}

/** Fenced code is set apart. No other Markdown is read, so a model can make no link or image. */
function withCodeBlocks(text) {
  return text.split(/(?:^|\n+)```[\w+#-]*(?:\n+|$)/).map((piece, index) => element(index % 2 ? "pre" : "span", piece));
}
