// Lets the reader sort, search and unfold each long table.

function sortable(listing) {
  const body = listing.querySelector("tbody");
  const search = listing.querySelector("input");
  const rows = [...body.rows];
  const usual = rows.filter((row) => !row.hidden).length;
  const { noun } = listing.dataset;
  const told = listing.appendChild(make("p.note.extent"));
  const toggle = listing.appendChild(make("button.plain"));
  let all = false;
  let sorted = "";

  function show() {
    const sought = search?.value.trim() ?? "";
    // Names are found as they are typed, so the last word may be unfinished.
    const terms = termsOf(sought.replace(/[\p{L}\p{N}]$/u, sought.includes('"') ? "$&" : "$&*"));
    let matches = 0;
    for (const row of rows) {
      row.hidden = !terms.every((term) => isIn([row.cells[0].textContent], term)) || (++matches > usual && !all);
    }
    const shown = all ? matches : Math.min(matches, usual);
    const matching = sought && ` that match “${sought}”, out of ${counted(rows.length)}`;
    told.textContent = matches
      ? `The table shows ${counted(shown)} of the ${counted(matches)} ${noun}${matching}${sorted}.`
      : `None of the ${counted(rows.length)} ${noun} has a word that begins with “${sought}”.`;
    told.hidden = shown === rows.length && !sorted;
    toggle.hidden = matches <= usual;
    toggle.textContent = all ? "Show fewer" : `Show ${counted(matches)} ${noun}`;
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
    sorted = `, sorted by ${heading.textContent}, ${heading.getAttribute("aria-sort")}`;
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
    onRestored(show);
  }
  show();
}

document.querySelectorAll(".listing").forEach(sortable);
