// Searches texts for whole words and exact phrases, in any letter case.

// Scripts that put no spaces between words have no whole words to look for.
const LETTER = String.raw`(?:(?![\p{sc=Han}\p{sc=Hiragana}\p{sc=Katakana}\p{sc=Thai}])[\p{L}\p{M}\p{N}])`;
const NOT_INSIDE_A_WORD = `(?!(?<=${LETTER})${LETTER})`;

/** Each word, and each phrase in double quotes. Outside quotes, `*` stands for any letters. */
function termsOf(query) {
  // A phone's keyboard types curly quotes.
  const typed = query.replace(/[“”„]/g, '"').match(/"[^"]*"?|[^\s"]+/g) ?? [];
  return typed.flatMap((term) => {
    const isQuoted = term.startsWith('"');
    const text = isQuoted ? term.replaceAll('"', "").trim() : term.replace(/^[(,;]+|[),;:.?!]+$/g, "");
    let source = text.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&").replace(/\s+/g, "\\s+");
    if (!isQuoted) source = source.replace(/(?:\\\*)+/g, `${LETTER}*`);
    return text ? { text, pattern: new RegExp(NOT_INSIDE_A_WORD + source + NOT_INSIDE_A_WORD, "giu") } : [];
  });
}

/** A phrase must lie within one of the texts. */
const isIn = (texts, { pattern }) => texts.some((text) => text.search(pattern) >= 0);

/** Where each match of any term starts and ends. */
function hitsIn(text, terms) {
  return terms.flatMap(({ pattern }) => [...text.matchAll(pattern)].map((hit) => [hit.index, hit.index + hit[0].length]));
}
