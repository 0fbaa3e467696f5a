// Draws one image's picture, and its predictions beside the gold.

const WORD = /([\p{L}\p{N}]+)/u;
const wordsOf = (text) => text.toLowerCase().split(WORD).filter((_, place) => place % 2);

/** `emphasis` holds the search's `terms`, and the concepts or words that a table of errors has `marked`. */
function drawing({ tasks, sides, names, pictures }, emphasis) {
  const nameOf = (label) => (Object.hasOwn(names, label) ? names[label] : label);
  const sought = (text) => (emphasis.marked.includes(text) ? "sought" : "");

  /** The part of a text that starts at `offset`, with the letters of the `hits` marked. */
  function withHits(part, hits, offset = 0) {
    const cuts = [0, ...hits.flat().map((cut) => cut - offset).filter((cut) => cut > 0 && cut < part.length), part.length];
    return [...new Set(cuts)].sort((a, b) => a - b).map((cut, place, all) => {
      const piece = part.slice(cut, all[place + 1]);
      const isHit = piece && hits.some(([start, end]) => start <= offset + cut && offset + cut < end);
      return isHit ? make("span.hit", piece) : piece;
    });
  }

  const searchable = (text) => withHits(text, hitsIn(text, emphasis.terms));

  function chips(labels, others, miss) {
    const look = (label) => (!others ? "" : others.includes(label) ? "shared" : miss);
    // A concept that was found by its CUI shows only its name.
    const named = (label) =>
      label !== nameOf(label) && hitsIn(label, emphasis.terms).length ? make("span.hit", nameOf(label)) : searchable(nameOf(label));
    const drawn = labels.map((label) => make(`span.chip.${look(label)}.${sought(label)}`, named(label)));
    return drawn.length ? drawn : make("span.soft", "none");
  }

  function marked(text, other) {
    const theirs = new Set(wordsOf(other ?? ""));
    const parts = text.split(WORD);
    const hits = hitsIn(text, emphasis.terms);
    // Words are at the odd places. A short gap between two shared ones joins them into a phrase.
    const isShared = (place) =>
      place % 2
        ? theirs.has(parts[place]?.toLowerCase())
        : parts[place].length <= 2 && isShared(place - 1) && isShared(place + 1);
    let end = 0;
    const piece = (part, place) => {
      end += part.length;
      return make(`${isShared(place) ? "mark" : "span"}.${sought(part.toLowerCase())}`, withHits(part, hits, end - part.length));
    };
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

  return { nameOf, searchable, picture, about, results };
}
