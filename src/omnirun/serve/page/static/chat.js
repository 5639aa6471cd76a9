// The Chat view. The page holds the conversation, and sends all of it with each message.

import {postForEvents} from "./api.js";
import {ClipPicker, toDataUrl} from "./clip.js";
import {askBeforeLeaving, byId, formatCount, fromTemplate, setStoppable, warn} from "./dom.js";
import {isPlaying, pauseAll, playback} from "./player.js";
import {clearOnEdit, cutShort, reporting} from "./problems.js";
import {card, checkSettings, continuesText, setting, speechFields} from "./settings.js";
import {Take, requestSpeech} from "./take.js";

const AT_LIMIT = "The answer reached its limit of tokens. Raise Max tokens for a longer one.";
const AT_END = "The answer stops here, because the model has no room for more tokens.";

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
  take = card.speaks ? new Take({captioned: false}) : null;
  text = "";
  tokens = 0; // of the prompt and the answer so far
  begun = false;

  constructor() {
    this.element.ariaBusy = "true";
    if (this.take) this.element.querySelector(".words").after(this.take.element);
  }

  append({choices: [choice], usage}) {
    this.tokens = usage.total_tokens;
    if (!choice) return;
    const {content, reasoning_content: reasoning, audio} = choice.delta ?? {content: choice.text};
    if (content || reasoning || audio?.data || choice.finish_reason) this.begun = true;
    if (content) {
      this.text += content;
      this.element.querySelector(".words").append(content); // Replacing the text would drop the reader's selection.
    }
    if (reasoning) {
      this.element.querySelector(".reasoning").hidden = false;
      this.element.querySelector(".reasoning p").append(reasoning);
    }
    this.take?.append(audio?.data, audio?.segments);
    warn(this.element, ...choice.warnings ?? []);
    if (choice.finish_reason === "length") warn(this.element, this.tokens < card.max_len ? AT_LIMIT : AT_END);
  }

  /** A continued text comes without audio, so it is spoken by a request of its own. */
  async speak() {
    for await (const event of requestSpeech(this.text, running.signal)) {
      this.take.append(event.audio, event.segments);
      warn(this.element, ...event.warnings ?? []);
    }
  }

  finish() {
    this.element.ariaBusy = "false";
    if (!this.take) return;
    warn(this.element, ...this.take.finish());
    if (!this.take.player.length) this.take.remove();
  }
}

async function send() {
  const continues = continuesText();
  const clip = byId("question").hidden ? null : await question.get();
  const text = byId("message").value;
  if (!text.trim() && !clip) return;
  const own = chat; // New chat may replace `chat` before the answer ends.
  const message = {role: "user", content: clip ? await spokenContent(text, clip) : text};
  const asked = addMessage("user", text, clip);
  const answer = new Answer();
  byId("message").value = "";
  if (clip) question.set(null);
  byId("chat-full").hidden = true;
  byId("chat-form").scrollIntoView({block: "nearest"});
  let isFull = false;
  try {
    for await (const chunk of continues ? requestContinuation(text) : requestAnswer([...own.messages, message])) {
      keepingFormInView(() => answer.append(chunk));
      if (answer.begun) own.tokens = answer.tokens;
      showChatLimit();
    }
    isFull = !continues && answer.tokens >= card.max_len;
    if (continues && answer.take && answer.text.trim()) await answer.speak();
  } catch (error) {
    warn(answer.element, cutShort(error));
    isFull = error.code === "context_length_exceeded" && !continues && own.messages.length > 0;
    if (!isFull) throw error;
  } finally {
    answer.finish();
    if (answer.begun) {
      own.messages.push(message, {role: "assistant", content: answer.text});
      if (answer.take) own.takes.push(answer.take);
    } else {
      asked.remove();
      answer.element.remove();
      putBack(text, clip);
    }
  }
  if (isFull) {
    byId("chat-full").hidden = false;
    byId("chat-full").scrollIntoView({block: "nearest"});
  }
}

/** Returns an unanswered message to the form, without disturbing what the user has entered there since. */
function putBack(text, clip) {
  const field = byId("message");
  if (!field.value) field.value = text;
  else if (text) field.setRangeText(`${text}\n`, 0, 0, "preserve");
  if (clip && question.isEmpty) question.set(clip);
}

async function spokenContent(text, clip) {
  const parts = [{type: "audio_url", audio_url: {url: await toDataUrl(clip)}}];
  if (text.trim()) parts.push({type: "text", text});
  return parts;
}

function textFields() {
  return {
    temperature: setting("temperature"),
    max_tokens: setting("max-tokens"),
    seed: setting("seed"),
    stream: true,
    stream_options: {include_usage: true, continuous_usage_stats: true},
  };
}

function requestContinuation(prompt) {
  return postForEvents("v1/completions", {...textFields(), prompt}, running.signal);
}

function requestAnswer(messages) {
  const fields = textFields();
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

/** Runs `grow`, and scrolls after the growing answer unless the reader has scrolled away or is selecting text. */
function keepingFormInView(grow) {
  const wasInView = byId("chat-form").getBoundingClientRect().bottom <= innerHeight + 1;
  grow();
  if (wasInView && !byId("messages").matches(":active")) byId("chat-form").scrollIntoView({block: "nearest"});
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
  byId("chat-full").hidden = true;
  showChatLimit();
  byId("message").focus();
}

askBeforeLeaving(() => byId("messages").hasChildNodes());
clearOnEdit(byId("chat-problem"));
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
byId("chat-restart").addEventListener("click", clear);
document.addEventListener("keydown", event => {
  if (event.key === "Escape") stop();
});
