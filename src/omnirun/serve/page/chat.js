// The Chat view. The page holds the conversation, and sends all of it with each message.

import {postForEvents} from "./api.js";
import {ClipPicker, toDataUrl} from "./clip.js";
import {byId, formatCount, fromTemplate, setStoppable, warn} from "./dom.js";
import {isPlaying, pauseAll, playback} from "./player.js";
import {cutShort, reporting} from "./problems.js";
import {card, checkSettings, setting, speechFields} from "./settings.js";
import {Take} from "./take.js";

const AT_LIMIT = "The answer reached its limit of tokens. Raise Max tokens, or start a new chat if this one is full.";

const question = new ClipPicker(byId("question"));
let chat = newChat();
let running = null; // the AbortController of the request in flight

function newChat() {
  return {messages: [], takes: [], tokens: 0};
}

export function showChatLimit() {
  byId("chat-count").textContent = `${formatCount(chat.tokens)} of ${formatCount(card.max_len)} tokens`;
}

/** One answer, which grows on the page as its chunks come. */
class Answer {
  element = addMessage("assistant", "");
  take = card.speaks ? new Take() : null;
  text = "";
  begun = false;

  constructor() {
    this.element.ariaBusy = "true";
    if (this.take) this.element.querySelector(".words").after(this.take.element);
  }

  append(choice) {
    const {content, reasoning_content: reasoning, audio} = choice.delta ?? {content: choice.text};
    if (content || reasoning || audio?.data || choice.finish_reason) this.begun = true;
    this.text += content ?? "";
    this.element.querySelector(".words").textContent = this.text;
    if (reasoning) {
      this.element.querySelector(".reasoning").hidden = false;
      this.element.querySelector(".reasoning p").append(reasoning);
    }
    this.take?.append(audio?.data, audio?.segments);
    warn(this.element, ...choice.warnings ?? []);
    if (choice.finish_reason === "length") warn(this.element, AT_LIMIT);
  }

  finish() {
    this.element.ariaBusy = "false";
    if (!this.take) return;
    warn(this.element, ...this.take.finish());
    if (!this.take.player.length) this.take.remove();
  }
}

async function send() {
  const clip = await question.get();
  const text = byId("message").value;
  if (!text.trim() && !clip) return;
  const own = chat; // New chat may replace `chat` before the answer ends.
  const message = {role: "user", content: clip ? await spokenContent(text, clip) : text};
  const asked = addMessage("user", text, clip);
  const answer = new Answer();
  byId("message").value = "";
  if (clip) question.set(null);
  byId("chat-form").scrollIntoView({block: "nearest"});
  try {
    for await (const chunk of requestAnswer([...own.messages, message])) {
      keepingFormInView(() => chunk.choices.forEach(choice => answer.append(choice)));
      own.tokens = chunk.usage?.total_tokens ?? own.tokens;
    }
  } catch (error) {
    warn(answer.element, cutShort(error));
    throw error;
  } finally {
    answer.finish();
    if (answer.begun) {
      own.messages.push(message, {role: "assistant", content: answer.text});
      if (answer.take) own.takes.push(answer.take);
    } else {
      // The message goes back into the form, to be changed or sent again.
      asked.remove();
      answer.element.remove();
      byId("message").value = text + byId("message").value;
      if (clip) question.set(clip);
    }
    showChatLimit();
  }
}

async function spokenContent(text, clip) {
  const parts = [{type: "audio_url", audio_url: {url: await toDataUrl(clip)}}];
  if (text.trim()) parts.push({type: "text", text});
  return parts;
}

function requestAnswer(messages) {
  const fields = {
    temperature: setting("temperature"),
    max_tokens: setting("max-tokens"),
    seed: setting("seed"),
    stream: true,
    stream_options: {include_usage: true},
  };
  if (setting("raw")) {
    return postForEvents("v1/completions", {...fields, prompt: messages.at(-1).content}, running.signal);
  }
  const system = setting("system");
  fields.messages = system ? [{role: "system", content: system}, ...messages] : messages;
  if (card.speaks) fields.audio = {...speechFields(), format: "pcm16"};
  return postForEvents("v1/chat/completions", fields, running.signal);
}

function addMessage(role, text, clip = null) {
  const element = fromTemplate("message-template");
  element.classList.add(role);
  element.ariaLabel = role === "user" ? "You" : "The model";
  element.querySelector(".words").textContent = text;
  if (clip) {
    const audio = new Audio(URL.createObjectURL(clip));
    audio.controls = true;
    element.prepend(audio);
  }
  byId("messages").append(element);
  return element;
}

/** Runs `grow`, and scrolls after the growing answer unless the reader has scrolled away from it. */
function keepingFormInView(grow) {
  const wasInView = byId("chat-form").getBoundingClientRect().bottom <= innerHeight + 1;
  grow();
  if (wasInView) byId("chat-form").scrollIntoView({block: "nearest"});
}

function stop() {
  running?.abort();
  pauseAll();
}

function showStop() {
  setStoppable(byId("chat-stop"), running !== null || isPlaying(), byId("message"));
  byId("send").ariaDisabled = String(running !== null);
}

function clear() {
  stop();
  for (const take of chat.takes) take.remove();
  for (const audio of byId("messages").querySelectorAll("audio")) URL.revokeObjectURL(audio.src);
  chat = newChat();
  byId("messages").replaceChildren();
  byId("chat-problem").textContent = "";
  showChatLimit();
  byId("message").focus();
}

byId("message").addEventListener("keydown", event => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  byId("chat-form").requestSubmit();
});
byId("chat-form").addEventListener("submit", async event => {
  event.preventDefault();
  if (running || !checkSettings()) return;
  running = new AbortController();
  showStop();
  await reporting(byId("chat-problem"), send);
  running = null;
  showStop();
});
byId("chat-stop").addEventListener("click", stop);
playback.addEventListener("change", showStop);
byId("chat-clear").addEventListener("click", clear);
document.addEventListener("keydown", event => {
  if (event.key === "Escape") stop();
});
