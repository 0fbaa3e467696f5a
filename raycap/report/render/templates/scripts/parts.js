// What the other scripts build on. Text from the corpus only ever becomes text nodes.
"use strict";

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

/** After Back, a browser fills the controls in again once the page has loaded, and fires no input event. */
function onRestored(redraw) {
  addEventListener("pageshow", () => setTimeout(redraw));
}
