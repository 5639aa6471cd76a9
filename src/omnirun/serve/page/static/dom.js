// Helpers for the document. Text from a user or a model reaches the page only through `textContent`.

export const byId = id => document.getElementById(id);

/** Returns a new copy of the element in a <template>. */
export function fromTemplate(id) {
  return byId(id).content.firstElementChild.cloneNode(true);
}

/** Sets an element's text if it differs, so that a screen reader does not repeat it. */
export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

/** Adds warnings to the list inside `parent`, leaving out those that it already shows. */
export function warn(parent, ...warnings) {
  const list = parent.querySelector(".warnings");
  for (const warning of warnings) {
    if ([...list.children].some(item => item.textContent === warning)) continue;
    const item = document.createElement("li");
    item.textContent = warning;
    list.append(item);
  }
}

/** Enables a Stop button or disables it. A disabled button would lose the keyboard's focus, so `next` takes that. */
export function setStoppable(button, stoppable, next) {
  if (!stoppable && document.activeElement === button) next.focus();
  button.disabled = !stoppable;
}

/** Has the browser ask before the page is reloaded or closed, whenever `wouldLose()` is true. */
export function askBeforeLeaving(wouldLose) {
  addEventListener("beforeunload", event => {
    if (wouldLose()) event.preventDefault();
  });
}

export const formatCount = count => count.toLocaleString("en");
