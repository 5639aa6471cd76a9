// The Speak view, which sends a text to /v1/audio/speech and lists the takes, newest first.

import {byId, formatCount, fromTemplate, setStoppable, warn} from "./dom.js";
import {isPlaying, pauseAll, playback} from "./player.js";
import {clearOnEdit, cutShort, reporting} from "./problems.js";
import {card, checkSettings, setting} from "./settings.js";
import {Take, requestSpeech} from "./take.js";

let running = null; // the AbortController of the request in flight

// The server counts code points, and a string's own length counts some of them twice.
const textLength = () => [...byId("text").value].length;

export function showTextLimit() {
  const count = byId("text-count");
  count.textContent = `${formatCount(textLength())} of ${formatCount(card.max_text)} characters`;
  count.classList.toggle("over", textLength() > card.max_text);
}

async function speak() {
  const excess = textLength() - card.max_text;
  if (excess > 0) {
    throw new Error(`The text is over the limit by ${formatCount(excess)}. Shorten it, or raise server.max_text.`);
  }
  stop();
  const request = new AbortController();
  running = request;
  const input = byId("text").value;
  const take = new Take({captioned: true});
  const item = addItem(take, input, request);
  try {
    for await (const event of requestSpeech(input, request.signal)) {
      take.append(event.audio, event.segments);
      warn(item, ...event.warnings ?? []);
    }
  } catch (error) {
    warn(item, cutShort(error));
    if (!take.player.length) {
      take.remove();
      item.remove();
    }
    throw error;
  } finally {
    if (running === request) running = null;
    showStop();
    warn(item, ...take.finish());
  }
}

function addItem(take, text, request) {
  const item = fromTemplate("spoken-template");
  item.querySelector(".words").textContent = text;
  item.querySelector(".voice").textContent = setting("voice") ?? "";
  item.querySelector(".heading").after(take.element);
  item.querySelector(".remove").addEventListener("click", () => {
    request.abort();
    take.remove();
    item.remove();
    byId("speak").focus();
  });
  byId("takes").prepend(item);
  return item;
}

function stop() {
  running?.abort();
  pauseAll();
}

function showStop() {
  setStoppable(byId("speak-stop"), running !== null || isPlaying(), byId("speak"));
}

clearOnEdit(byId("speak-problem"));
byId("text").addEventListener("input", showTextLimit);
byId("text").addEventListener("keydown", event => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) byId("speak-form").requestSubmit();
});
byId("speak-form").addEventListener("submit", event => {
  event.preventDefault();
  if (checkSettings()) reporting(byId("speak-problem"), speak);
});
byId("speak-stop").addEventListener("click", stop);
playback.addEventListener("change", showStop);
document.addEventListener("keydown", event => {
  if (event.key === "Escape") stop();
});
