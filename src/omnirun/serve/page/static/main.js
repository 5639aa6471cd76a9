// The page's entry point. It asks the server what its model can do, and shows the views that fit.

import {fetchJson, server, setKey} from "./api.js";
import {showChatLimit} from "./chat.js";
import {byId} from "./dom.js";
import {askToConnect} from "./problems.js";
import {card, showSettings} from "./settings.js";
import {showTextLimit} from "./speak.js";
import {loadVoices} from "./voices.js";

let connecting = false;

async function connect() {
  connecting = true;
  try {
    setKey(byId("key").value.trim());
    await showModel();
    byId(currentView() === "speak" ? "text" : "message").focus();
  } catch (error) {
    byId("model").textContent = card.id ?? "Not connected";
    askToConnect(error);
    byId(error.needsKey ? "key" : "connect").focus();
  }
  connecting = false;
}

async function showModel() {
  const models = await fetchJson("v1/models");
  Object.assign(card, models.data[0]);
  if (card.speaks) await loadVoices();
  byId("model").textContent = card.id;
  byId("connection").hidden = true;
  byId("views").hidden = !(card.speaks && card.chats);
  showTextLimit();
  showChatLimit();
  showView();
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
byId("raw").addEventListener("change", showView);
byId("connection").addEventListener("submit", event => {
  event.preventDefault();
  connect();
});
// A server that is back may have been started with another model.
server.addEventListener("answer", () => {
  if (connecting || byId("connection").hidden) return;
  byId("connection").hidden = true;
  showModel().catch(askToConnect);
});
connect();
