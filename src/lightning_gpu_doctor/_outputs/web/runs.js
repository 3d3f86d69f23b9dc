// The table of runs. Users' text reaches the page only as text nodes.
const COLUMNS = {
  run: "Run", started: "Started", state: "State", verdict: "Verdict", speed: "Speed",
  advisory: "First advisory", back: "GPU-hours back",
};
const NUMBERS = ["speed", "back"];
const LARGEST_FIRST = [...NUMBERS, "started"];
const DATES = new Intl.DateTimeFormat(undefined, { dateStyle: "short", timeStyle: "short" });
const NAMES = new Intl.Collator(undefined, { numeric: true });

function element(tag, attributes, ...children) {
  const made = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children.filter(Boolean));
  return made;
}

// Redrawing replaces the element that has the focus, so its successor gets it.
function keepingFocus(parent, redraw) {
  const keyOf = (part) => part.dataset.key ?? part.closest("details")?.dataset.key;
  const alike = (model) => [...parent.querySelectorAll(model.tagName)].filter((part) => keyOf(part) === keyOf(model));
  const focused = parent.contains(document.activeElement) ? document.activeElement : null;
  const place = focused && alike(focused).indexOf(focused);
  redraw();
  if (focused && document.activeElement !== focused) alike(focused)[place]?.focus({ preventScroll: true });
}

function matching(runs, search) {
  const words = search.toLowerCase().split(/\s+/).filter(Boolean);
  return runs.filter((run) => {
    const text = [...Object.values(run.cells), run.id, run.script, run.code, run.change_in_brief].join(" ").toLowerCase();
    return words.every((word) => text.includes(word));
  });
}

// `order` is a column, after a minus if the largest come first.
function sorted(runs, order) {
  const [sign, column] = order.startsWith("-") ? [-1, order.slice(1)] : [1, order];
  const text = (run) => (column === "started" ? run.started_at : run.cells[column]) ?? "";
  const byNumber = ({ order: { [column]: a } }, { order: { [column]: b } }) => a[0] - b[0] || a[1] - b[1];
  const byText = (a, b) => NAMES.compare(text(a), text(b));
  return [...runs].sort((a, b) => sign * (NUMBERS.includes(column) ? byNumber : byText)(a, b));
}

function firstOrder(column) {
  return LARGEST_FIRST.includes(column) ? `-${column}` : column;
}

function headings() {
  const heading = ([column, title]) =>
    element("th", { "data-column": column, class: NUMBERS.includes(column) ? "gd-number" : "" },
      element("button", { type: "button" }, title));
  return element("tr", {}, element("th", { "aria-label": "Compare" }), ...Object.entries(COLUMNS).map(heading));
}

function rowOf(run, href) {
  const { cells } = run;
  const contents = {
    run: [element("a", { href, target: "_parent", "data-key": run.id }, cells.run), run.script && element("small", {}, run.script)],
    started: [run.started_at && DATES.format(new Date(run.started_at))],
    speed: [cells.speed, run.change_in_brief && element("small", { class: `gd-${run.change}` }, run.change_in_brief)],
  };
  const kinds = { state: `gd-is-${cells.state}`, speed: "gd-number", back: "gd-number" };
  const box = element("input", { type: "checkbox", "data-key": run.id, "aria-label": `Compare ${cells.run}` });
  box.disabled = ["tuning", "unreadable"].includes(cells.state);
  const cell = (column) =>
    element("td", { "data-column": column, class: kinds[column] ?? "" }, ...(contents[column] ?? [cells[column]]));
  return element("tr", {}, element("td", {}, box), ...Object.keys(COLUMNS).map(cell));
}

// Only the rows that have changed are drawn again, since there may be thousands.
function drawRows(body, runs, { hrefOf, current, ticked }) {
  const drawn = new Map([...body.rows].map((row) => [row.content, row]));
  const rows = runs.map((run) => {
    const content = JSON.stringify([run.id, run.cells, run.started_at, run.change_in_brief]);
    const row = drawn.get(content) ?? Object.assign(rowOf(run, hrefOf(run)), { content });
    row.setAttribute("aria-current", current.includes(run.id));
    row.querySelector("input").checked = ticked.includes(run.id);
    return row;
  });
  const kept = new Set(rows);
  keepingFocus(body, () => {
    for (const row of drawn.values()) if (!kept.has(row)) row.remove();
    let next = body.firstChild;
    for (const row of rows) row === next ? (next = next.nextSibling) : body.insertBefore(row, next);
  });
}

