// Sorts the page's tables and draws its images. Text from the corpus only ever becomes text nodes.
"use strict";

const CARDS = 12;
const WORD = /([\p{L}\p{N}]+)/u;
const byId = (name) => document.getElementById(name);
const natural = new Intl.Collator("en", { numeric: true }).compare;
const counted = (count) => count.toLocaleString("en");

/** `make("dd.gold", "text", node)`. Children that are false, null or undefined are left out. */
function make(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const node = document.createElement(tag);
  node.classList.add(...classes.filter(Boolean));
  node.append(...children.flat(Infinity).filter((child) => child || child === 0));
  return node;
}

/** Orders by a number, and puts whatever lacks one last. */
function byValue(value, sign) {
  return (a, b) => {
    const [first, second] = [value(a), value(b)];
    return Number.isNaN(first) - Number.isNaN(second) || sign * (first - second) || 0;
  };
}

function sortable(listing) {
  const body = listing.querySelector("tbody");
  const search = listing.querySelector("input");
  const rows = [...body.rows];
  const usual = rows.filter((row) => !row.hidden).length;
  const toggle = listing.appendChild(make("button.plain"));
  let all = false;

  function show() {
    const sought = search ? search.value.trim().toLowerCase() : "";
    let matches = 0;
    for (const row of rows) {
      row.hidden = !row.cells[0].textContent.toLowerCase().includes(sought) || (++matches > usual && !all);
    }
    toggle.hidden = matches <= usual;
    toggle.textContent = all ? "Show fewer" : `Show ${counted(matches)} ${listing.dataset.noun}`;
  }

  function sortBy(heading) {
    const numeric = heading.classList.contains("n");
    const current = heading.getAttribute("aria-sort");
    const sign = (current ? current === "ascending" : numeric) ? -1 : 1;
    const texts = new Map(rows.map((row) => [row, row.cells[heading.cellIndex].textContent]));
    const number = (row) => parseFloat(texts.get(row).replaceAll(",", "").replace("−", "-"));
    rows.sort(numeric ? byValue(number, sign) : (a, b) => sign * natural(texts.get(a), texts.get(b)));
    for (const each of heading.parentNode.cells) each.removeAttribute("aria-sort");
    heading.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
    body.append(...rows);
    show();
  }

  for (const heading of listing.querySelectorAll("th")) {
    heading.replaceChildren(make("button", heading.textContent));
    heading.onclick = () => sortBy(heading);
  }
  toggle.onclick = () => {
    all = !all;
    show();
  };
  if (search) {
    search.parentNode.hidden = false;
    search.oninput = show;
  }
  show();
}

/** What a box rests on, in words. */
function meaningOf(box) {
  const step = make("span.step", box.step);
  const strength = box.strength?.toFixed(2);
  if (box.method === "modality") return "The modality describes the whole image, so it has no box.";
  if (!box.edges) return ["No place found: no part of the image moved ", step, " towards this term."];
  const meaning = {
    cam: ["The area that the tagger (step ", step, `) relied on most. It gives the concept a probability of ${strength}.`],
    qformer: [
      "The area that the captioner (step ", step,
      `) relied on most. Hiding one part of it takes ${Math.round(100 * box.strength)}% off the term's likelihood.`,
    ],
    vlm: ["Where the vision-language model of ", step, " says that it is. It gives no strength."],
  }[box.method] ?? ["Placed by ", step, "."];
  return [meaning, box.uncertain && " Dotted, because it is uncertain."];
}

/** Puts each label at its box's corner, or on the nearest line where it covers no other. */
function placeFlags(frame) {
  const taken = [];
  for (const flag of frame.querySelectorAll(".flag:not([hidden])")) {
    const box = flag.previousSibling;
    const [width, height] = [flag.offsetWidth, flag.offsetHeight + 1];
    const left = Math.max(0, Math.min(box.offsetLeft, frame.clientWidth - width - 1));
    const wanted = Math.max(0, box.offsetTop - height + 1);
    const isFree = (top) =>
      top >= 0 && taken.every(([a, b, c]) => c <= left || left + width <= a || Math.abs(top - b) >= height);
    let top = wanted;
    for (let line = 1; !isFree(top); line++) {
      top = isFree(wanted - line * height) ? wanted - line * height : wanted + line * height;
    }
    taken.push([left, top, left + width + 1]);
    Object.assign(flag.style, { left: `${left}px`, top: `${top}px` });
  }
}

function gallery({ rows, tasks, sides, names, pictures }) {
  const form = byId("query");
  const viewer = byId("viewer");
  const compared = sides.length > 1;
  const nameOf = (label) => (Object.hasOwn(names, label) ? names[label] : label);
  const wordsOf = (text) => text.toLowerCase().split(WORD).filter((_, place) => place % 2);
  let lead = null;
  let found = [];
  let opened = 0;

  function valueOf(row, task) {
    const scores = (row.rejected ? null : row[task]?.scores) ?? [];
    if (!scores.length || scores.includes(null)) return NaN;
    return compared ? scores[1] - scores[0] : scores[0];
  }

  function differs(row, task) {
    if (!row[task]) return false;
    const [first, second] = compared ? row[task].predicted : [row[task].gold, row[task].predicted[0]];
    const form = (value) => JSON.stringify(task === "concepts" ? [...new Set(value)].sort() : wordsOf(value));
    return first !== null && form(first) !== form(second);
  }

  function searched(row) {
    const values = Object.keys(tasks).flatMap((task) => (row[task] ? [row[task].gold ?? [], row[task].predicted] : []));
    const parts = values.flat(2);
    return (row.searched ??= [row.id, ...parts, ...parts.map(nameOf)].join("\n").toLowerCase());
  }

  function order(choice) {
    const [kind, task] = choice.split(" ");
    if (kind === "id") return (a, b) => natural(a.id, b.id);
    if (kind === "pictures") return (a, b) => !a.pictures - !b.pictures;
    if (kind === "apart") return byValue((row) => Math.abs(valueOf(row, task)), -1);
    return byValue((row) => valueOf(row, task), kind === "low" ? 1 : -1);
  }

  function refresh() {
    const query = Object.fromEntries(new FormData(form));
    const sought = query.text.trim().toLowerCase();
    const terms = (sought.match(/"[^"]+"|[^\s"]+/g) ?? []).map((term) => term.replaceAll('"', ""));
    const isKept = (row) =>
      (!query.modality || row.modality === query.modality) &&
      (!query.split || row.split === query.split) &&
      (!query.only || (query.only === "rejected" ? row.rejected : differs(row, query.only))) &&
      terms.every((term) => searched(row).includes(term));
    const isNamed = (row) => row.id.toLowerCase() === sought;
    found = (lead?.rows ?? rows).filter(isKept).sort(order(query.order));
    found.sort((a, b) => isNamed(b) - isNamed(a));
    byId("count").textContent = `${counted(found.length)} of ${counted(rows.length)} ${byId("count").dataset.noun}`;
    byId("lead").hidden = !lead;
    byId("lead").textContent = lead ? `${lead.title} ✕` : "";
    byId("cards").replaceChildren();
    showMore();
  }

  function showMore() {
    const shown = byId("cards").childElementCount;
    byId("cards").append(...found.slice(shown, shown + CARDS).map((row, place) => card(row, shown + place)));
    byId("more").hidden = shown + CARDS >= found.length;
  }

  const sought = (text) => (lead?.marked.includes(text) ? "sought" : "");

  function chips(labels, others, miss) {
    const look = (label) => (!others ? "" : others.includes(label) ? "shared" : miss);
    const drawn = labels.map((label) => make(`span.chip.${look(label)}.${sought(label)}`, nameOf(label)));
    return drawn.length ? drawn : make("span.soft", "none");
  }

  function marked(text, other) {
    const theirs = new Set(wordsOf(other ?? ""));
    const parts = text.split(WORD);
    // Words are at the odd places. A short gap between two shared ones joins them into a phrase.
    const isShared = (place) =>
      place % 2
        ? theirs.has(parts[place]?.toLowerCase())
        : parts[place].length <= 2 && isShared(place - 1) && isShared(place + 1);
    const piece = (part, place) => make(`${isShared(place) ? "mark" : "span"}.${sought(part.toLowerCase())}`, part);
    return make("span.text", parts.map((part, place) => part && piece(part, place)));
  }

  function result(row, task) {
    if (!row[task]) return null;
    const { gold, predicted, scores } = row[task];
    const draw = task === "concepts" ? chips : marked;
    const entry = (title, score, kind, content) => [
      make("dt", `${title} ${task === "concepts" ? task : "caption"}`, score != null && make("b", `${tasks[task]} ${score.toFixed(2)}`)),
      Object.assign(make(`dd.${kind}`, content), { dir: "auto" }),
    ];
    const all = task === "concepts" ? predicted.flat() : predicted.join(" ");
    return make(
      `dl.result.${task}`,
      gold !== null && entry("Gold", null, "gold", draw(gold, all, "missed")),
      predicted.map((own, side) => entry(sides[side], scores[side], "predicted", draw(own, gold, "wrong"))),
    );
  }

  function picture(place, alt) {
    if (place == null) return make("div.absent", "This page has no picture of it.");
    const [src, width, height, fault] = pictures[place];
    return src ? Object.assign(make("img"), { src, width, height, alt }) : make("div.absent", `Not shown: ${fault}`);
  }

  function about(row) {
    const views = row.pictures?.length > 1 && `${row.pictures.length} images`;
    return [row.modality !== "Not stated" && row.modality, row.split, views].filter(Boolean).join(" · ");
  }

  function results(row) {
    return [
      row.rejected && make("p.warning", `The run could not read it: ${row.rejected}`),
      Object.keys(tasks).map((task) => result(row, task)),
    ];
  }

  function card(row, place) {
    const node = make(
      "article.example",
      make("header", make("button.id", row.id), make("span.soft", about(row))),
      make("div.scan", picture(row.pictures?.[0], row.id)),
      make("div", results(row)),
    );
    node.onclick = () => getSelection().isCollapsed && open(place);
    return node;
  }

  /** Draws the boxes into the frame, and returns their legend. */
  function boxes(row, frame) {
    const placed = row.boxes.filter((box) => box.edges && frame);
    const entries = placed.map((box, index) => {
      const colour = `b${index % 6}`;
      const [left, top, right, bottom] = box.edges;
      const outline = make(`i.box.${colour}.${box.uncertain ? "unsure" : ""}`);
      outline.style.inset = [top, 1 - right, 1 - bottom, left].map((share) => `${100 * share}%`).join(" ");
      const source = [box.step, box.strength?.toFixed(2)].filter(Boolean).join(" ");
      const flag = make(`span.flag.${colour}`, `${index + 1} ${box.term} (${source})`);
      const tick = Object.assign(make("input"), { type: "checkbox", checked: true });
      tick.onchange = () => {
        outline.hidden = flag.hidden = !tick.checked;
        placeFlags(frame);
      };
      frame.append(outline, flag);
      return make("li", make("label", tick, make(`span.number.${colour}`, index + 1), make("b", box.term)), " ", meaningOf(box));
    });
    const others = row.boxes.filter((box) => !placed.includes(box));
    return [
      make("h4", "What the boxes mean"),
      make("p.note", "A box explains a model's own output. It is no detection: the term may be wrong, and the place need not be where a radiologist would point."),
      make("ul.legend", entries, others.map((box) => make("li.unplaced", make("b", box.term), " ", meaningOf(box)))),
    ];
  }

  function neighbours({ step, found }) {
    const entry = ([id, similarity, caption, place]) =>
      make(
        "li",
        place !== null && make("div.scan", picture(place, id)),
        make("div", make("div.soft", make("bdi", id), ` · similarity ${similarity.toFixed(2)}`), make("bdi", caption)),
      );
    return found.length > 0 && [make("h4", "Nearest images, by ", make("span.step", step)), make("ol.neighbours", found.map(entry))];
  }

  function open(place) {
    const row = found[(opened = place)];
    const views = (row.pictures ?? [null]).map((each) => {
      const drawn = picture(each, row.id);
      if (!drawn.src) return drawn;
      const frame = make("div.image", drawn);
      frame.style.setProperty("--aspect", pictures[each][1] / pictures[each][2]);
      return frame;
    });
    const frame = views[0].matches(".image") ? views[0] : null;
    viewer.querySelector(".id").textContent = row.id;
    viewer.querySelector(".opened").replaceChildren(
      make("div.views", views),
      make(
        "div",
        make("p.soft", about(row)),
        !row.pictures && !compared && make("p.note", "To see it, give its ID to ", make("code", "raycap report RUN --ids"), "."),
        results(row),
        row.boxes?.length > 0 && boxes(row, frame),
        row.neighbours && neighbours(row.neighbours),
      ),
    );
    byId("boxes").hidden = !viewer.querySelector(".box");
    byId("previous").disabled = place === 0;
    byId("next").disabled = place === found.length - 1;
    if (!viewer.open) viewer.showModal();
    resized.disconnect();
    if (frame) {
      placeFlags(frame);
      resized.observe(frame);
    }
  }

  function follow(button) {
    const places = button.dataset.rows.split(" ").filter(Boolean);
    const absent = parseInt(button.textContent.replaceAll(",", "")) - places.length;
    lead = {
      title: button.title + (absent ? ` (${counted(absent)} more are not in this page)` : ""),
      rows: places.map((place) => rows[place]),
      marked: JSON.parse(button.dataset.marked),
    };
    form.reset();
    if (lead.rows.some((row) => !row.pictures)) form.elements.order.value = "pictures";
    refresh();
    byId("examples").scrollIntoView();
  }

  const resized = new ResizeObserver(([entry]) => placeFlags(entry.target));
  form.hidden = false;
  form.oninput = refresh;
  form.onsubmit = (event) => event.preventDefault();
  byId("more").onclick = showMore;
  byId("lead").onclick = () => {
    lead = null;
    refresh();
  };
  byId("previous").onclick = () => open(opened - 1);
  byId("next").onclick = () => open(opened + 1);
  byId("close").onclick = () => viewer.close();
  viewer.onkeydown = (event) => byId({ ArrowLeft: "previous", ArrowRight: "next" }[event.key])?.click();
  document.querySelector("main").addEventListener("click", ({ target }) => target.dataset.rows === undefined || follow(target));
  refresh();
}

document.querySelectorAll(".listing").forEach(sortable);
if (byId("gallery")) gallery(JSON.parse(byId("gallery").textContent));
