// Draws /api/state. Whatever comes from there enters the page as text nodes, never as markup.

const POLL_INTERVAL_MS = 1000;
const REQUEST_TIMEOUT_MS = 4000;
/** With more partitions than this, a shard's cells are too many for labels. */
const MAX_LABELLED_CELLS = 64;
/** Owners' colours. Red and amber are reserved for warnings and failures. */
const HUES = [217, 162, 278, 192, 320, 95, 248, 135];
const HEADLINES = { fine: "Nothing is held up", warning: "Needs attention", failure: "Delivery is held up" };

const getElement = (id) => document.getElementById(id);
const sumField = (items, field) => items.reduce((total, item) => total + item[field], 0);
const formatExact = new Intl.NumberFormat("en", { maximumFractionDigits: 0 }).format;
const formatCompact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 }).format;
const formatCount = (count, noun) => `${formatExact(count)} ${noun}${count === 1 ? "" : "s"}`;
const formatTime = (ms) => new Date(ms).toLocaleTimeString("en-GB");

function formatDuration(ms) {
  const units = [["d", 864e5], ["h", 36e5], ["min", 6e4], ["s", 1e3]];
  const [unit, size] = units.find(([, size]) => ms >= size) ?? ["ms", 1];
  return `${Number((ms / size).toFixed(ms < 10 * size ? 1 : 0))} ${unit}`;
}

function fillNode(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    // The Content-Security-Policy forbids style attributes.
    if (name.startsWith("--")) node.style.setProperty(name, value);
    else node.setAttribute(name, value);
  }
  node.append(...children.flat());
  return node;
}

const createHtml = (tag, attributes, ...children) => fillNode(document.createElement(tag), attributes, children);
const createSvg = (tag, attributes, ...children) =>
  fillNode(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

/** Replaces only what has changed, so that selected text and scroll positions survive a poll. */
function updateChildren(parent, nodes) {
  if (parent.childNodes.length !== nodes.length) return parent.replaceChildren(...nodes);
  [...parent.childNodes].forEach((old, index) => {
    const next = nodes[index];
    if (old.cloneNode().isEqualNode(next.cloneNode())) updateChildren(old, [...next.childNodes]);
    else old.replaceWith(next);
  });
}

function showSummary(level, headline, findings) {
  // Findings put commands between backticks.
  const renderText = (text) => text.split("`").map((part, index) => (index % 2 ? createHtml("code", {}, part) : part));
  const items = findings.map((finding) => createHtml("li", { class: finding.level }, renderText(finding.text)));
  getElement("summary").className = level;
  updateChildren(getElement("summary"), [createHtml("strong", {}, headline), createHtml("ul", {}, items)]);
  document.title = `${headline} · outbox-relay`;
}

function showFindings({ problems, shards }) {
  const all = [
    ...problems.map((text) => ({ level: "failure", text })),
    ...shards.flatMap(({ shard, findings }) => findings.map(({ level, text }) => ({ level, text: `${shard}: ${text}` }))),
  ];
  // The relay and its status query may report the same error.
  const distinct = [...new Map(all.map((finding) => [finding.text, finding])).values()];
  const bySeverity = ["failure", "warning"].flatMap((level) => distinct.filter((finding) => finding.level === level));
  const level = bySeverity[0]?.level ?? "fine";
  showSummary(level, HEADLINES[level], bySeverity);
}

function showFigures({ history, shards }, relays) {
  const partitions = shards.flatMap(({ status }) => status?.partitions ?? []);
  const recent = history.slice(-5);
  const lag = recent.findLast((sample) => sample.lag_p99_ms !== null)?.lag_p99_ms;
  const oldest = Math.max(0, ...partitions.map((partition) => partition.oldest_seconds ?? 0));
  const parked = sumField(partitions, "parked");
  // A total that leaves out a silent shard must not pass for the whole.
  const total = (text) => (partitions.length === 0 ? "?" : shards.every(({ status }) => status) ? text : `≥ ${text}`);
  const renderFigure = (label, value, className = "") =>
    createHtml("div", { class: `figure ${className}` }, createHtml("small", {}, label), createHtml("b", {}, value));
  updateChildren(getElement("figures"), [
    renderFigure("Events/s, this relay", formatExact(sumField(recent, "events_per_second") / (recent.length || 1))),
    renderFigure("Lag p99, this relay", lag === undefined ? "–" : formatDuration(lag)),
    renderFigure("Backlog", total(formatExact(sumField(partitions, "backlog")))),
    renderFigure("Oldest undelivered", total(formatDuration(oldest * 1000))),
    renderFigure("Parked", total(formatExact(parked)), parked ? "warning" : ""),
    renderFigure("Relays", total(formatExact(relays.length))),
  ]);
}

/** The least of 1, 2, 4, 6, 8, 10, 20… that is not below `value`, so that its half is round too. */
function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return power * [1, 2, 4, 6, 8, 10].find((step) => step * power >= value);
}

/** Splits a series where it has no value, since a line across would suggest some. */
function splitSeries(history, field) {
  const runs = [[]];
  for (const sample of history) {
    if (sample[field] === null) runs.push([]);
    else runs.at(-1).push(sample);
  }
  return runs.filter((run) => run.length > 0);
}

/** `series` maps a sample's field to its class. */
function showChart(id, history, series, format) {
  const [left, right, top, bottom] = [54, getElement(id).clientWidth - 4, 8, getElement(id).clientHeight - 20];
  const end = history.at(-1)?.at ?? Date.now() / 1000;
  const span = Math.max(60, end - (history[0]?.at ?? end));
  const maxValue = roundUp(Math.max(2, ...Object.keys(series).flatMap((field) => history.map((sample) => sample[field]))));
  const x = (at) => (right - ((end - at) / span) * (right - left)).toFixed(1);
  const y = (value) => (bottom - (value / maxValue) * (bottom - top)).toFixed(1);
  const levels = [0, maxValue / 2, maxValue].flatMap((value) => [
    createSvg("line", { x1: left, x2: right, y1: y(value), y2: y(value) }),
    createSvg("text", { x: left - 8, y: y(value), dy: 4, "text-anchor": "end" }, format(value)),
  ]);
  const times = Object.entries({ start: end - span, middle: end - span / 2, end }).map(([anchor, at]) =>
    createSvg("text", { x: x(at), y: bottom + 17, "text-anchor": anchor }, formatTime(at * 1000)),
  );
  const curves = Object.entries(series).flatMap(([field, className]) =>
    splitSeries(history, field).flatMap((run) => {
      // The empty last step makes a lone sample a dot.
      const d = `M${run.map((sample) => `${x(sample.at)},${y(sample[field])}`).join("L")}h0`;
      return [
        createSvg("path", { class: `area ${className}`, d: `${d}V${bottom}H${x(run[0].at)}Z` }),
        createSvg("path", { class: `curve ${className}`, d }),
      ];
    }),
  );
  updateChildren(getElement(id), [createSvg("svg", { role: "img", "aria-label": `${id} over ${formatDuration(span * 1000)}` }, levels, times, curves)]);
}

function renderCell({ partition, owner, backlog, oldest_seconds, parked, in_step }, hue, maxBacklog) {
  const title = [
    `Partition ${partition}`,
    in_step ? (owner ?? "no owner") : "stopped: needs repair",
    `backlog ${formatExact(backlog)}`,
    oldest_seconds !== null && `oldest ${formatDuration(oldest_seconds * 1000)}`,
    parked > 0 && `${formatExact(parked)} parked`,
  ].filter(Boolean).join("\n");
  const className = !in_step ? "failure" : owner ? "owned" : "idle";
  // The root keeps a small backlog visible beside a huge one.
  const share = Math.ceil(100 * Math.sqrt(backlog / maxBacklog));
  const attributes = { class: `cell ${className} ${parked ? "parked" : ""}`, title, "--hue": hue(owner), "--fill": `${share}%` };
  return createHtml("div", attributes, createHtml("small", {}, partition), createHtml("b", {}, formatCompact(backlog)));
}

function showShards({ relay: self, shards }, relays) {
  const hue = (name) => HUES[Math.max(0, relays.indexOf(name)) % HUES.length];
  // A healthy backlog of a few events should not look full.
  const maxBacklog = Math.max(1000, ...shards.flatMap(({ status }) => status?.partitions.map(({ backlog }) => backlog) ?? []));
  const renderShard = ({ shard, status }) => {
    const head = (note) => createHtml("div", { class: "shard-head" }, createHtml("h3", {}, shard), createHtml("small", {}, note));
    if (!status) return [head("does not answer")];
    const { partitions } = status;
    const notes = [
      formatCount(status.partition_count, "partition"),
      `backlog ${formatExact(sumField(partitions, "backlog"))}`,
      ...["paused", "repartitioning"].filter((state) => status[state]),
    ];
    const owners = status.relays.map(({ name, reader }) => {
      const owned = formatCount(partitions.filter(({ owner }) => owner === name).length, "partition");
      const note = ` ${name === self ? "this relay · " : ""}${owned} · reads: ${reader}`;
      return createHtml("li", { class: "owned", "--hue": hue(name) }, name, createHtml("small", {}, note));
    });
    const cells = partitions.map((partition) => renderCell(partition, hue, maxBacklog));
    return [
      head(notes.join(" · ")),
      createHtml("div", { class: cells.length > MAX_LABELLED_CELLS ? "map dense" : "map" }, cells),
      createHtml("ul", { class: "relays" }, owners),
    ];
  };
  updateChildren(getElement("shards"), shards.map((shard) => createHtml("div", { class: "shard" }, renderShard(shard))));
}

function showParked({ shards }) {
  const events = shards.flatMap(({ shard, parked }) => parked.map((event) => ({ shard, ...event })));
  const renderNote = (...text) => createHtml("p", { class: "quiet" }, text);
  if (events.length === 0) {
    return updateChildren(getElement("parked"), [renderNote(shards.every(({ status }) => status) ? "None." : "None in the shards that answer.")]);
  }
  const getRetryDelay = (event) => Date.parse(event.retry_at) - Date.now();
  const columns = {
    Topic: (event) => [createHtml("code", {}, event.topic), event.whole_topic ? renderNote("whole topic held") : ""],
    Key: (event) => (event.key === null ? renderNote("none") : createHtml("code", {}, event.key)),
    "Reason and id": (event) => [createHtml("p", {}, event.reason), createHtml("small", {}, event.id, shards.length > 1 ? ` in ${event.shard}` : "")],
    "Behind it": (event) => formatExact(event.behind),
    "Parked for": (event) => formatDuration(Math.max(0, Date.now() - Date.parse(event.parked_at))),
    "Next try": (event) => [getRetryDelay(event) > 0 ? `in ${formatDuration(getRetryDelay(event))}` : "due", renderNote(formatCount(event.attempts, "attempt"))],
  };
  const head = createHtml("tr", {}, Object.keys(columns).map((name) => createHtml("th", {}, name)));
  const rows = events.map((event) => createHtml("tr", {}, Object.values(columns).map((value) => createHtml("td", {}, value(event)))));
  const all = sumField(shards.flatMap(({ status }) => status?.partitions ?? []), "parked");
  const unlisted = all - events.length - sumField(events, "behind");
  const more = unlisted > 0 ? [renderNote(`${formatExact(unlisted)} more: see `, createHtml("code", {}, "outbox-relay parked list"))] : [];
  updateChildren(getElement("parked"), [createHtml("table", {}, head, rows), ...more]);
}

function showState(state) {
  const relays = [...new Set(state.shards.flatMap(({ status }) => status?.relays.map(({ name }) => name) ?? []))].sort();
  getElement("relay").textContent = `${state.relay} · version ${state.version}`;
  showFindings(state);
  showFigures(state, relays);
  showChart("throughput", state.history, { events_per_second: "median" }, formatCompact);
  showChart("lag", state.history, { lag_p99_ms: "tail", lag_p50_ms: "median" }, formatDuration);
  showShards(state, relays);
  showParked(state);
}

async function fetchState() {
  const response = await fetch("api/state", { cache: "no-store", signal: AbortSignal.timeout(REQUEST_TIMEOUT_MS) });
  if (!response.ok) throw new Error(`HTTP ${response.status}`);
  return response.json();
}

let answeredAt;

async function pollState() {
  // A hidden tab should cost the databases nothing.
  const state = document.hidden && answeredAt ? undefined : await fetchState().catch(() => null);
  setTimeout(pollState, POLL_INTERVAL_MS);
  if (state === undefined) return;
  document.body.classList.toggle("stale", !state);
  if (state) {
    answeredAt = Date.now();
    showState(state);
  } else {
    const age = answeredAt ? `What you see is from ${formatTime(answeredAt)}. ` : "";
    const text = `${age}Other relays may still be delivering: run \`outbox-relay status\`. This page keeps trying.`;
    showSummary("failure", "This relay is not answering", [{ level: "failure", text }]);
  }
}

pollState();
