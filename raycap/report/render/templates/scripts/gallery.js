// Lists the images that match the reader's search and filters.

const CARDS = 12;
const DRAG_PIXELS = 4;

function gallery(held) {
  const { rows, tasks, sides } = held;
  const form = byId("query");
  const compared = sides.length > 1;
  const emphasis = { terms: [], marked: [] };
  const draw = drawing(held, emphasis);
  const open = viewing(held, draw);
  const asked = () => Object.fromEntries(new FormData(form));
  const { one, many } = byId("count").dataset;
  const plural = (count) => `${counted(count)} ${count === 1 ? one : many}`;
  let lead = null;
  let found = [];
  let drawnFor = "";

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

  function textsOf(row) {
    const valuesOf = (task) => (row[task] ? [row[task].gold ?? [], row[task].predicted].flat(2) : []);
    return (row.texts ??= [...new Set([row.id, ...Object.keys(tasks).flatMap(valuesOf), ...valuesOf("concepts").map(draw.nameOf)])]);
  }

  const matches = (row) => emphasis.terms.every((term) => isIn(textsOf(row), term));

  function order(choice) {
    const [kind, task] = choice.split(" ");
    if (kind === "id") return (a, b) => natural(a.id, b.id);
    if (kind === "pictures") return (a, b) => !a.pictures - !b.pictures;
    if (kind === "apart") return byValue((row) => Math.abs(valueOf(row, task)), -1);
    return byValue((row) => valueOf(row, task), kind === "low" ? 1 : -1);
  }

  const chosen = (name) => form.elements[name].selectedOptions[0].text;
  const quoted = (texts) => texts.map((text) => `“${text}”`).join(", ");
  const filters = () => [lead?.title, ...["only", "modality", "split"].map((name) => form.elements[name].value && chosen(name))].filter(Boolean);

  function whyNothing() {
    const { terms } = emphasis;
    const hidden = rows.filter(matches).length;
    if (hidden) {
      const what = terms.length ? `The search finds ${plural(hidden)}, but none` : `No ${one}`;
      return `${what} passes the filters ${quoted(filters())}.`;
    }
    const absent = terms.find((term) => !rows.some((row) => isIn(textsOf(row), term)));
    if (!absent) return `Each of ${quoted(terms.map((term) => term.text))} is in some ${one}, but no ${one} has them all.`;
    const wider = [`${absent.text}*`, `*${absent.text}*`].find((text) => {
      const [term, ...more] = termsOf(text);
      return !more.length && rows.some((row) => isIn(textsOf(row), term));
    });
    return [
      `No ${one} here has “${absent.text}” in its ID, captions or concepts.`,
      wider && `The search matches whole words. To find it inside longer ones, search for ${wider} instead.`,
      (!wider || /\d/.test(absent.text)) && byId("nothing").dataset.elsewhere,
    ].filter(Boolean).map((sentence) => make("span", sentence, " "));
  }

  function refresh() {
    const query = asked();
    const sought = query.text.trim();
    drawnFor = JSON.stringify(query);
    Object.assign(emphasis, { terms: termsOf(sought), marked: lead?.marked ?? [] });
    const isKept = (row) =>
      (!query.modality || row.modality === query.modality) &&
      (!query.split || row.split === query.split) &&
      (!query.only || (query.only === "rejected" ? row.rejected : differs(row, query.only))) &&
      matches(row);
    const isNamed = (row) => row.id.toLowerCase() === sought.toLowerCase();
    found = (lead?.rows ?? rows).filter(isKept).sort(order(query.order));
    found.sort((a, b) => isNamed(b) - isNamed(a));
    byId("count").textContent = `${counted(found.length)} of ${counted(rows.length)} ${many}`;
    byId("lead").hidden = !lead;
    byId("lead").textContent = lead ? `${lead.title} ✕` : "";
    byId("nothing").hidden = found.length > 0;
    byId("nothing").replaceChildren(...(found.length ? [] : [whyNothing()].flat()));
    byId("cards").replaceChildren();
    showMore();
  }

  function showMore() {
    const shown = byId("cards").childElementCount;
    byId("cards").append(...found.slice(shown, shown + CARDS).map((row, place) => card(row, shown + place)));
    byId("more").hidden = shown + CARDS >= found.length;
    const sought = form.elements.text.value.trim();
    const limits = [sought && `the search “${sought}”`, filters().length && `the filters ${quoted(filters())}`].filter(Boolean);
    byId("listed").textContent =
      `This print shows ${counted(byId("cards").childElementCount)} of the ${plural(found.length)}` +
      (limits.length ? ` found by ${limits.join(" and ")}, out of ${counted(rows.length)}.` : ".") +
      ` The order is “${chosen("order")}”.`;
  }

  function card(row, place) {
    const node = make(
      "article.example",
      make("header", make("button.id", draw.searchable(row.id)), make("span.soft", draw.about(row))),
      make("div.scan", draw.picture(row.pictures?.[0], row.id)),
      make("div", draw.results(row)),
    );
    let pressed = null;
    node.onpointerdown = (event) => (pressed = event);
    node.onclick = ({ detail, x, y }) => {
      // Dragging over the card's text to select it ends in a click too.
      const wasDragged = detail > 0 && pressed && Math.hypot(x - pressed.x, y - pressed.y) > DRAG_PIXELS;
      if (!wasDragged || getSelection().isCollapsed) open(found, place);
    };
    return node;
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

  form.hidden = false;
  form.oninput = refresh;
  form.onsubmit = (event) => event.preventDefault();
  byId("more").onclick = showMore;
  byId("lead").onclick = () => {
    lead = null;
    refresh();
  };
  document.querySelector("main").addEventListener("click", ({ target }) => target.dataset.rows === undefined || follow(target));
  onRestored(() => JSON.stringify(asked()) === drawnFor || refresh());
  refresh();
}

if (byId("gallery")) gallery(JSON.parse(byId("gallery").textContent));
