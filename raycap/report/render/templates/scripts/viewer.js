// Shows one image large, with its boxes and its neighbours.

/** Why a box is dotted. */
function doubtOf(box) {
  if (box.method === "vlm") return "that model said that it could not make the term out";
  if (box.strength < box.sureFrom) return `that number is below ${box.sureFrom}, so the model is unsure of the term itself`;
  return "the model relied more on other areas together, so the place is uncertain";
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
      `) relied on most. Hiding one part of it takes away ${strength} of the term's likelihood.`,
    ],
    vlm: ["Where the vision-language model of ", step, " says that it is. It gives no number."],
  }[box.method] ?? ["Placed by ", step, "."];
  return [meaning, box.uncertain && ` The box is dotted because ${doubtOf(box)}.`];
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
    // As shares, because no script runs when a print resizes the picture.
    Object.assign(flag.style, { left: `${(100 * left) / frame.clientWidth}%`, top: `${(100 * top) / frame.clientHeight}%` });
  }
}

/** Draws the boxes into the frame, and returns their legend. */
function boxesOf(row, frame) {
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
  const hasBoth = ["cam", "qformer"].every((method) => placed.some((box) => box.method === method));
  return [
    make("h4", "What the boxes mean"),
    make("p.note", "A box explains a model's own output. It is not a detection: the term may be wrong, and the place need not be where a radiologist would point."),
    make("ul.legend", entries, others.map((box) => make("li.unplaced", make("b", box.term), " ", meaningOf(box)))),
    hasBoth && make("p.note", "The two kinds of number are different measures, so do not compare them. The tagger's says how likely the concept is. The captioner's says how much the word depends on that area."),
  ];
}

/** Returns the function that opens the viewer at one place in a list of rows. */
function viewing({ sides }, { picture, about, results }) {
  // As a child of the body, it can be printed without the rest of the page.
  const viewer = document.body.appendChild(byId("viewer"));
  const resized = new ResizeObserver(([entry]) => placeFlags(entry.target));

  function neighbours({ step, found }) {
    const entry = ([id, similarity, caption, place]) =>
      make(
        "li",
        place !== null && make("div.scan", picture(place, id)),
        make("div", make("div.soft", make("bdi", id), ` · similarity ${similarity.toFixed(2)}`), make("bdi", caption)),
      );
    return found.length > 0 && [make("h4", "Nearest images, by ", make("span.step", step)), make("ol.neighbours", found.map(entry))];
  }

  function framed(place, alt) {
    const drawn = picture(place, alt);
    if (!drawn.src) return drawn;
    const frame = make("div.image", drawn);
    frame.style.setProperty("--aspect", drawn.getAttribute("width") / drawn.getAttribute("height"));
    return frame;
  }

  function open(rows, place) {
    const row = rows[place];
    const views = (row.pictures ?? [null]).map((each) => framed(each, row.id));
    const frame = views[0].matches(".image") ? views[0] : null;
    viewer.querySelector(".id").textContent = row.id;
    viewer.querySelector(".opened").replaceChildren(
      make(
        "div",
        make("div.views", views),
        frame && make("p.note", "Left and right are the patient's. In the usual frontal or axial view, the patient's right is on the left of the picture."),
      ),
      make(
        "div",
        make("p.soft", about(row)),
        !row.pictures && sides.length === 1 && make("p.note", "To see it, give its ID to ", make("code", "raycap report RUN --ids"), "."),
        results(row),
        row.boxes?.length > 0 && boxesOf(row, frame),
        row.neighbours && neighbours(row.neighbours),
      ),
    );
    byId("boxes").hidden = !viewer.querySelector(".box");
    for (const [name, to] of [["previous", place - 1], ["next", place + 1]]) {
      Object.assign(byId(name), { disabled: !rows[to], onclick: () => open(rows, to) });
    }
    if (!viewer.open) viewer.showModal();
    viewer.scrollTop = 0;
    // A control that was replaced or disabled takes the focus out of the viewer with it.
    if (!viewer.querySelector(":focus:enabled")) byId("close").focus();
    resized.disconnect();
    if (frame) {
      placeFlags(frame);
      resized.observe(frame);
    }
  }

  byId("source").textContent = document.title;
  byId("close").onclick = () => viewer.close();
  document.addEventListener("keydown", ({ key, altKey, ctrlKey, metaKey, shiftKey }) => {
    if (!viewer.open || altKey || ctrlKey || metaKey || shiftKey) return;
    byId({ ArrowLeft: "previous", ArrowRight: "next" }[key])?.click();
  });
  return open;
}
