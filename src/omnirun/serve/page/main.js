// The page's entry point. It asks the server what its model can do, and shows the views that fit.

import {fetchJson, setKey} from "./api.js";
import {showChatLimit} from "./chat.js";
import {byId} from "./dom.js";
import {askToConnect} from "./problems.js";
import {card, showSettings} from "./settings.js";
import {showTextLimit} from "./speak.js";
import {loadVoices} from "./voices.js";

async function connect() {
  try {
    setKey(byId("key").value.trim());
    const models = await fetchJson("v1/models");
    Object.assign(card, models.data[0]);
    if (card.speaks) await loadVoices();
  } catch (error) {
    byId("model").textContent = card.id ?? "Not connected";
    askToConnect(error);
    return;
  }
  byId("model").textContent = card.id;
  byId("connection").hidden = true;
  byId("views").hidden = !(card.speaks && card.chats);
  byId("question").hidden = !card.listens;
  showTextLimit();
  showChatLimit();
  showView();
  byId(currentView() === "speak" ? "text" : "message").focus();
}

function currentView() {
  if (!card.speaks) return "chat";
  if (!card.chats) return "speak";
  return byId("views").querySelector(":checked").value;
}

function showView() {
  const view = currentView();
  byId("speak-view").hidden = view !== "speak";
  byId("chat-view").hidden = view !== "chat";
  showSettings(view);
}

byId("views").addEventListener("change", showView);
byId("connection").addEventListener("submit", event => {
  event.preventDefault();
  connect();
});
connect();
