// The frame around the view: the table of runs, links, TensorBoard's theme and live updates.
// Addresses are relative, so that they hold behind a path prefix.
const POLL_MS = 2000;
const TIMEOUT_MS = 30000;
const SEARCH_KEY = "gpu_doctor/search";
const NO_RUNS = "No GPU Doctor report or profiler trace under this log folder yet. It will appear here once a run writes one.";
const FRAME = `<link rel="stylesheet" href="view.css">
  <div class="gpu-doctor">
    <div class="gd-page gd-frame">
      <p class="gd-card gd-advisory gd-notice" role="alert" hidden></p>
      <div class="gd-tools">
        <input type="search" placeholder="Search runs" aria-label="Search runs">
        <select aria-label="Sort by"></select>
        <span class="gd-quiet gd-count"></span>
      </div>
      <div class="gd-runs"><table aria-label="Runs"><thead></thead><tbody></tbody></table></div>
      <h2 class="gd-shown"><b></b> <span></span></h2>
      <div class="gd-notices"></div>
    </div>
    <main></main>
  </div>`;

async function get(address) {
  const response = await fetch(address, { cache: "no-store", signal: AbortSignal.timeout(TIMEOUT_MS) });
  if (!response.ok) throw new Error(`status ${response.status}`);
  return response.json();
}

function followTheme() {
  const outer = window.parent.document.body;
  const apply = () => (document.body.dataset.theme = outer.classList.contains("dark-mode") ? "dark" : "light");
  new MutationObserver(apply).observe(outer, { attributeFilter: ["class"] });
  apply();
}

// The choice stands in TensorBoard's own address, as `#gpu_doctor&doctorRun=...&doctorBase=...`.
function chosen() {
  const found = new URLSearchParams(window.parent.location.hash);
  return { run: found.get("doctorRun"), base: found.get("doctorBase") };
}

function linkTo(run, base) {
  const parts = Object.entries({ doctorRun: run, doctorBase: base }).filter(([, id]) => id);
  const address = new URL(window.parent.location);
  address.hash = ["gpu_doctor", ...parts.map(([key, id]) => `${key}=${encodeURIComponent(id)}`)].join("&");
  return address.href;
}

function replaceView(view, html, isSame) {
  const parts = () => [...view.querySelectorAll("details")];
  const opened = new Map(isSame ? parts().map((part) => [part.dataset.key, part.open]) : []);
  const { scrollX, scrollY } = window;
  keepingFocus(view, () => {
    view.innerHTML = html;
    for (const part of parts()) part.open = opened.get(part.dataset.key) ?? part.open;
  });
  window.scrollTo(scrollX, scrollY);
}

function age(seconds) {
  for (const [unit, name] of [[86400, "days"], [3600, "hours"], [60, "minutes"]]) {
    if (seconds >= 2 * unit) return `${Math.floor(seconds / unit)} ${name} ago`;
  }
  return `${Math.max(0, Math.round(seconds))} s ago`;
}

function notice(text, kind, links) {
  const anchors = Object.entries(links).flatMap(([title, href]) => [" ", element("a", { href, target: "_parent", "data-key": title }, title)]);
  return element("p", { class: `gd-card gd-advisory gd-notice gd-${kind}` }, text, ...anchors);
}

// What the run gained over the one before it, and whether a later one has replaced it.
function noticesOf(run, runs) {
  const following = new Map(runs.filter((other) => !other.is_copy).map((other) => [other.previous, other]));
  let latest = run;
  while (following.has(latest.id)) latest = following.get(latest.id);
  return [
    latest !== run && notice(`This job has a later run: ${latest.cells.run}.`, "later",
      { "Open it.": linkTo(latest.id), "Compare with it.": linkTo(latest.id, run.id) }),
    run.previous && notice(run.change_sentence, run.change, { "Compare them.": linkTo(run.id, run.previous) }),
  ].filter(Boolean);
}

class Tab {
  listing = { runs: [], problems: [], is_searching: true };
  order = "";
  ticked = [];
  shown = {};
  turn = 0;

  constructor() {
    const find = (query) => document.querySelector(query);
    Object.assign(this, {
      alert: find("[role=alert]"), search: find("input"), sorter: find("select"), count: find(".gd-count"),
      head: find("thead"), body: find("tbody"), title: find(".gd-shown b"), status: find(".gd-shown span"),
      notices: find(".gd-notices"), view: find("main"),
    });
    this.head.append(headings());
    this.sorter.append(new Option("Latest first", ""));
    for (const [column, title] of Object.entries(COLUMNS)) this.sorter.append(new Option(`By ${title}`, firstOrder(column)));
    this.sorter.addEventListener("change", () => this.sortBy(this.sorter.value));
    this.search.value = sessionStorage.getItem(SEARCH_KEY) ?? "";
    this.search.addEventListener("input", () => {
      sessionStorage.setItem(SEARCH_KEY, this.search.value);
      this.drawTable();
    });
    this.head.addEventListener("click", ({ target }) => {
      const column = target.closest("th").dataset.column;
      if (column) this.sortBy({ [column]: `-${column}`, [`-${column}`]: column }[this.order] ?? firstOrder(column));
    });
    this.body.addEventListener("change", ({ target }) => this.tick(target.dataset.key, target.checked));
    window.parent.addEventListener("hashchange", () => this.follow());
    this.follow();
  }

  follow() {
    const { run, base } = chosen();
    if (base || this.ticked.length > 1) this.ticked = base ? [base, run] : [];
    this.attempt(() => this.draw());
  }

  sortBy(order) {
    this.order = order;
    for (const heading of this.head.querySelectorAll("th[data-column]")) {
      const { column } = heading.dataset;
      heading.setAttribute("aria-sort", { [column]: "ascending", [`-${column}`]: "descending" }[order] ?? "none");
    }
    this.drawTable();
  }

  tick(id, isOn) {
    this.ticked = [...this.ticked.filter((other) => other !== id), ...(isOn ? [id] : [])].slice(-2);
    const [later, earlier] = this.listing.runs.filter((run) => this.ticked.includes(run.id));
    if (earlier || chosen().base) window.parent.location.href = linkTo(later?.id, earlier?.id);
    this.drawTable();
  }

  // Without a choice, the tab follows the latest run.
  current() {
    const { run, base } = chosen();
    return { run: run ?? this.listing.runs[0]?.id, base: run && base };
  }

  drawTable() {
    const { runs } = this.listing;
    const found = matching(runs, this.search.value);
    const options = { hrefOf: (run) => linkTo(run.id), current: Object.values(this.current()), ticked: this.ticked };
    drawRows(this.body, this.order ? sorted(found, this.order) : found, options);
    const number = `${runs.length.toLocaleString()} run${runs.length === 1 ? "" : "s"}`;
    const hint = runs.length < 2 ? "" : this.ticked.length === 1 ? ". Tick another to compare." : ". Tick two to compare them.";
    this.count.textContent = `${found.length < runs.length ? `${found.length} of ` : ""}${number}${hint}`;
  }

  async draw() {
    const { runs, problems, is_searching, now_s } = this.listing;
    const ids = this.current();
    const [run, base] = [ids.run, ids.base].map((id) => runs.find((one) => one.id === id));
    const [key, turn] = [JSON.stringify([ids, Boolean(run)]), ++this.turn];
    this.drawTable();
    if (key !== this.shown.key) {  // another run's page must never stand under this one's name
      this.view.replaceChildren();
      this.shown = { key };
      this.body.querySelector("[aria-current=true]")?.scrollIntoView({ block: "nearest" });
    }
    this.title.textContent = !run ? "" : base ? `A: ${base.cells.run}\nB: ${run.cells.run}` : run.cells.run;
    this.status.textContent = run?.written_s && !base ? `written ${age(now_s - run.written_s)}` : "";
    const missing = runs.length && (!run ? ids.run : ids.base && !base && ids.base);
    const remarks = [...problems, missing && `There is no run "${missing}" in this log folder.`, !runs.length && !is_searching && NO_RUNS];
    this.say(remarks.filter(Boolean).map((text) => notice(text, "remark", {})), run && !base ? noticesOf(run, runs) : []);
    if (!run || missing) {
      this.shown = { key };
      return this.view.replaceChildren();
    }
    const version = `${run.version} ${base?.version}`;
    if (version === this.shown.version) return;
    if (this.shown.version && !document.getSelection().isCollapsed) {
      this.status.textContent = "Updates are paused while text is selected.";
      return;
    }
    const { html, error, pending } = await get(`view?${new URLSearchParams({ run: run.id, ...(base && { base: base.id }) })}`);
    if (turn !== this.turn) return;
    const text = pending ? "Reading the trace. A gigabyte takes up to a minute." : error;
    const message = () => element("div", { class: "gd-page" }, notice(text, pending ? "remark" : "slower", {})).outerHTML;
    replaceView(this.view, html ?? message(), Boolean(this.shown.version));
    this.shown = { key, version: pending ? undefined : version };
  }

  say(...groups) {
    const all = groups.flat();
    if (all.map((one) => one.outerHTML).join("") === this.notices.innerHTML) return;
    keepingFocus(this.notices, () => this.notices.replaceChildren(...all));
  }

  async attempt(work) {
    try {
      await work();
    } catch (error) {
      this.setProblem(`TensorBoard does not answer (${error.message}). What stands below may be out of date.`);
    }
  }

  setProblem(text) {
    if (this.alert.textContent !== text) this.alert.textContent = text;
    this.alert.hidden = !text;
    document.body.classList.toggle("gd-stale", Boolean(text));
  }

  async poll() {
    this.listing = await get("runs");
    await this.draw();
    this.setProblem("");
  }
}

export async function render() {
  document.body.className = "gd-copies";
  document.body.innerHTML = FRAME;
  followTheme();
  const tab = new Tab();
  for (;;) {
    // A tab that TensorBoard has hidden has no width.
    if (!document.hidden && document.body.offsetWidth) await tab.attempt(() => tab.poll());
    await new Promise((resolve) => setTimeout(resolve, tab.shown.version ? POLL_MS : POLL_MS / 4));
  }
}
