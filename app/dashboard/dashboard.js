// The page's controller. `viewRequest` is the only view state, and the URL encodes it. Every action
// changes it and posts it to the server, which returns the view. One request is in flight at a time.

const HEARTBEAT_INTERVAL_MS = 3000, TIMEOUT_MS = 15000;
// These keys are URL parameters, which users bookmark.
const DEFAULTS = {data: "", view: "rounds", round: 0, regime: "", colour: "", agent: "", constraint: "", speed: "4"};
const UPLOAD_NAME = "(upload)";
const DISCONNECTED_MESSAGE = "The server does not answer. This page will go on from here when it is back.";
const getElement = id => document.getElementById(id);
const tabId = sessionStorage.tabId ??= crypto.getRandomValues(new Uint32Array(4)).join("-");

const viewRequest = {...DEFAULTS, groups: [], settings: {}, pick_count: 0};
const actionQueue = [];
let currentView = {run: "", round: 0, rounds: 0, target_round: 0};
let isPlaying = false, isBusy = false, isDisconnected = false;
let playTimer, abortController = new AbortController();

/** Load `viewRequest` from the URL. A parameter whose name ends in `[]` is an item of a list. */
function readUrl() {
  for (const [name, value] of new URLSearchParams(location.search)) {
    const key = name.replace(/\[\]$/, "");
    const target = key in DEFAULTS || key === "groups" ? viewRequest : viewRequest.settings;
    target[key] = key === name && key !== "groups" ? value : [target[key] ?? [], value || []].flat();
  }
  viewRequest.round = Math.max(0, parseInt(viewRequest.round) || 0);
  if (![...document.querySelectorAll("nav button")].some(button => button.value === viewRequest.view)) {
    viewRequest.view = DEFAULTS.view;
  }
}

/** Store the non-default values of `viewRequest` in the URL. An empty list has one empty item. */
function writeUrl() {
  const pairs = Object.keys(DEFAULTS).filter(key => viewRequest[key] !== DEFAULTS[key]).map(key => [key, viewRequest[key]]);
  pairs.push(...viewRequest.groups.map(group => ["groups[]", group]));
  for (const [key, entry] of Object.entries(viewRequest.settings)) {
    const items = Array.isArray(entry) && (entry.length ? entry : [""]);
    pairs.push(...(items ? items.map(item => [`${key}[]`, item]) : [[key, entry]]));
  }
  history.replaceState(null, "", `?${new URLSearchParams(pairs)}`);
}

/** A response with an error status, as opposed to a network failure. */
class HttpError extends Error {}

/** Post `body`, a file or a JSON value, to `path` and return the response. */
async function sendRequest(path, body, signal = abortController.signal) {
  const isFile = body instanceof Blob;
  const headers = {"X-Tab": tabId, "Content-Type": isFile ? "application/octet-stream" : "application/json"};
  const response = await fetch(path, {method: "POST", headers, signal, body: isFile ? body : JSON.stringify(body)});
  if (!response.ok) throw new HttpError(await response.text());
  return response;
}

/** Stop at the displayed round and show `error`. */
function handleError(error) {
  isPlaying = false;
  isDisconnected = !(error instanceof HttpError);
  if (currentView.run) viewRequest.round = currentView.target_round = currentView.round;
  getElement("request-error").textContent = isDisconnected ? DISCONNECTED_MESSAGE : error.message;
  renderToolbar();
}

/** Return whether the server has yet to reach the requested round. */
const hasPendingRounds = () => currentView.round < currentView.target_round;

/** Update the playback controls and the view selector. */
function renderToolbar() {
  const {round, rounds} = currentView, slider = getElement("round");
  getElement("play").textContent = isPlaying ? "Pause" : hasPendingRounds() ? "Stop" : "Play";
  getElement("status").textContent = rounds ? `Round ${round} of ${rounds}` : "";
  slider.max = rounds;
  if (!actionQueue.length && !slider.matches(":active")) slider.value = round;
  getElement("speed").value = viewRequest.speed;
  for (const button of document.querySelectorAll("nav button")) button.ariaCurrent = button.value === viewRequest.view;
}

/** Display `view`, a response of `/render`. */
async function renderView(view) {
  if (view.run !== currentView.run || view.round === view.rounds) isPlaying = false;
  if (view.run) Object.assign(viewRequest, {round: view.target_round, agent: view.agent});
  currentView = view;
  renderParts(view.parts);
  const chart = getElement("chart");
  chart.hidden = !view.figure;
  chart.classList.toggle("animated", viewRequest.view === "population");
  if (view.figure) {
    const figure = JSON.parse(view.figure);
    chart.style.height = `${figure.layout.height}px`;
    await draw(chart, figure);
    chart.removeAllListeners("plotly_click");
    chart.on("plotly_click", ({points: [{customdata}]}) => customdata === undefined ||
      dispatchAction(() => Object.assign(viewRequest, {view: "agent", agent: String(customdata)})));
  }
  renderToolbar();
}

/**
 * Run `action` and render the resulting view. While a request is in flight the action is queued,
 * so that it applies to the view that this request returns.
 */
async function dispatchAction(action = () => {}) {
  actionQueue.push(action);
  if (isBusy) return;
  clearTimeout(playTimer);
  const startTime = performance.now();
  document.body.ariaBusy = isBusy = true;
  getElement("request-error").textContent = "";
  try {
    while (actionQueue.length || hasPendingRounds()) {
      while (actionQueue.length) await actionQueue.shift()();
      const width = document.querySelector("main").clientWidth;
      const response = await sendRequest("render", {...viewRequest, run: currentView.run, width});
      await renderView(await response.json());
    }
    isDisconnected = false;
  } catch (error) {
    handleError(error);
  }
  document.body.ariaBusy = isBusy = false;
  if (isPlaying) {
    const advanceRound = () => dispatchAction(() => { viewRequest.round += isPlaying; });
    playTimer = setTimeout(advanceRound, 1000 / viewRequest.speed - (performance.now() - startTime));
  } else {
    writeUrl();
  }
}

/** Pause and request the round that `getRound` returns once the queued actions have run. */
function seekRound(getRound) {
  isPlaying = false;
  dispatchAction(() => { viewRequest.round = getRound(); });
}

// Click handlers by `data-action`. Each receives its button's value.
const CLICK_HANDLERS = {
  togglePlay() {
    if (isPlaying || hasPendingRounds()) return seekRound(() => currentView.round);
    dispatchAction(() => {
      isPlaying = true;
      viewRequest.round = currentView.round === currentView.rounds ? 0 : currentView.round + 1;
    });
  },
  stepRound: () => seekRound(() => Math.min(viewRequest.round, hasPendingRounds() ? currentView.round : Infinity) + 1),
  runToEnd: () => seekRound(() => currentView.rounds),
  resetRound: () => seekRound(() => 0),
  selectView: view => dispatchAction(() => { viewRequest.view = view; }),
  pickAgent: () => dispatchAction(() => Object.assign(viewRequest, {agent: "", pick_count: viewRequest.pick_count + 1})),
  toggleAll(checkboxId) {
    const checkboxes = [...getElement(checkboxId).closest(".checkboxes").querySelectorAll("input")];
    const checked = 2 * checkboxes.filter(checkbox => checkbox.checked).length < checkboxes.length;
    checkboxes.forEach(checkbox => Object.assign(checkbox, {checked}));
    submitInput(checkboxes[0]);
  },
  restoreDefaults: () => dispatchAction(() => { viewRequest.settings = {}; }),
  revealField: key => revealElement(document.querySelector(`#settings [name="${CSS.escape(key)}"]`)),
  editUpload: () => dispatchAction(() => sendRequest("table/edit", {}).then(() => scrollTo(0, 0))),
  cancelUpload: () => dispatchAction(() => sendRequest("table/cancel", {})),
  submitUpload: () => dispatchAction(async () => {
    const isAccepted = await (await sendRequest("table/use", {})).json();
    if (!isAccepted) return;
    // Keep settings made for an upload, such as those of a link that was opened without its table.
    // If a run exists, the upload form's mutable columns take precedence.
    const retainedEntries = Object.entries(viewRequest.settings).filter(([key]) => !currentView.run || key !== "population.mutable");
    const settings = viewRequest.data === UPLOAD_NAME ? Object.fromEntries(retainedEntries) : {};
    Object.assign(viewRequest, {settings, data: UPLOAD_NAME});
    scrollTo(0, 0);
  }),
  downloadFile: name => dispatchAction(async () => {
    const response = await sendRequest(`download/${name}`, {...viewRequest, round: currentView.round});
    const href = URL.createObjectURL(await response.blob());
    Object.assign(document.createElement("a"), {href, download: name}).click();
    setTimeout(() => URL.revokeObjectURL(href), TIMEOUT_MS);
  }),
};

// Entry handlers by `data-form`.
const ENTRY_HANDLERS = {
  upload: (key, entry) => sendRequest("table/enter", {[key]: entry}),
  settings(key, entry) {
    delete viewRequest.settings[key];  // Move `key` to the end: the server attributes a conflict to the last entry.
    viewRequest.settings[key] = entry;
  },
  viewRequest(key, entry) {
    if (key === "data") Object.assign(viewRequest, {settings: {}, groups: [], agent: "", round: 0});
    viewRequest[key] = entry;
  },
};

/** Pass the value of `input`, or the checked values of its checkbox group, to its form's handler. */
function submitInput(input) {
  if (!input.dataset?.form) return;
  const checkedBoxes = input.closest(".checkboxes")?.querySelectorAll(":checked");
  const entry = checkedBoxes ? [...checkedBoxes].map(checkbox => checkbox.value) : input.value;
  input.isTyping = false;
  dispatchAction(() => {
    markEdited(input);
    return ENTRY_HANDLERS[input.dataset.form](input.name, entry);
  });
}

addEventListener("click", ({target}) => CLICK_HANDLERS[target.dataset?.action]?.(target.value));
addEventListener("change", ({target}) => submitInput(target));
addEventListener("input", ({target}) => { target.isTyping = target.type === "text"; });
// Text that `renderParts` copied into a replacement input fires no change event.
addEventListener("focusout", ({target}) => target.isTyping && target.isConnected && submitInput(target));
getElement("round").addEventListener("input", ({target: {valueAsNumber}}) => seekRound(() => valueAsNumber));
getElement("file").addEventListener("change", ({target}) => {
  const [file] = target.files, {maxBytes, tooLargeMessage} = target.dataset;
  target.value = "";
  if (file) dispatchAction(async () => {
    await sendRequest("table/cancel", {});
    if (file.size > maxBytes) getElement("request-error").textContent = `${file.name}: ${tooLargeMessage}`;
    else await sendRequest(`table/upload?${new URLSearchParams({name: file.name})}`, file);
    scrollTo(0, 0);
  });
});

let lastWidth = innerWidth;
addEventListener("resize", () => {
  if (lastWidth !== (lastWidth = innerWidth) && !actionQueue.length) dispatchAction();
});

// The heartbeat keeps the session from expiring, and detects disconnection and reconnection.
setInterval(async () => {
  try {
    await sendRequest("heartbeat", {}, AbortSignal.timeout(TIMEOUT_MS));
    if (isDisconnected && !isBusy) dispatchAction();
  } catch (error) {
    abortController.abort();
    abortController = new AbortController();
    handleError(error);
  }
}, HEARTBEAT_INTERVAL_MS);

readUrl();
dispatchAction();
