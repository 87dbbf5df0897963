// DOM patching. The server sends each fragment of the page in full, and only the elements that
// differ are replaced. This preserves focus, unsent text, collapsed sections and drawn plots.

/** Return the `data-key` of `node`, or else its markup, which is cached at the first call. */
const getNodeKey = node => node.dataset.key ?? (node.markup ??= node.outerHTML);

/** Make the children of `parent` match those of `source`, recursing into those with `data-key`. */
function patchChildren(parent, source) {
  const newNodes = [...source.children], newKeys = new Set(newNodes.map(getNodeKey));
  for (const oldNode of [...parent.children].filter(node => !newKeys.has(getNodeKey(node)))) {
    oldNode.querySelectorAll(".js-plotly-plot").forEach(Plotly.purge);
    oldNode.remove();
  }
  newNodes.forEach((newNode, index) => {
    const oldNode = parent.children[index];
    if (oldNode && getNodeKey(oldNode) === getNodeKey(newNode)) {
      if ("key" in newNode.dataset) patchChildren(oldNode, newNode);
    } else {
      newNode.querySelectorAll("[data-key] > *").forEach(getNodeKey);
      parent.insertBefore(newNode, oldNode);
    }
  });
  [...parent.children].slice(newNodes.length).forEach(node => node.remove());
}

/** Make the next patch replace the field of `input`, whose value no longer matches its markup. */
function markEdited(input) {
  const field = input.closest("[role=group]");
  if (field) field.markup = "edited";
}

/** Expand the sections that contain `element`, and scroll to it. */
function revealElement(element) {
  for (let section = element.closest("details"); section; section = section.parentElement.closest("details")) {
    section.open = true;
  }
  element.scrollIntoView({block: "center"});
}

/** Patch the page with `parts` (HTML by element ID), restore focus and reveal a new field error. */
function renderParts(parts) {
  const {id, value, selectionStart, selectionEnd, isTyping} = document.activeElement;
  const previouslyInvalid = new Set(document.querySelectorAll(".invalid"));
  for (const [partId, html] of Object.entries(parts)) {
    const template = Object.assign(document.createElement("template"), {innerHTML: html});
    patchChildren(document.getElementById(partId), template.content);
  }
  const focusTarget = document.getElementById(id);
  if (focusTarget && focusTarget !== document.activeElement) {
    focusTarget.focus({preventScroll: true});
    if (isTyping) Object.assign(focusTarget, {value, isTyping});
    if (focusTarget.type === "text") focusTarget.setSelectionRange(selectionStart, selectionEnd);
  }
  const newlyInvalid = [...document.querySelectorAll(".invalid")].find(field => !previouslyInvalid.has(field));
  if (newlyInvalid) revealElement(newlyInvalid);
  drawPlots();
}
