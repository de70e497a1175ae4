// Which cases a filter keeps. Each filter is a function from a value to a test of a row.
// A test of models has `models`, which says of each model whether it is wanted.

// The lake's "aten.mm.default" is shown as "mm".
const shortOperator = (name) => name.replace(/^aten\.|\.default$/g, "");
const searchTerms = (text) => text.match(/\[[^[\]]*\]|[^\s[]+/g) ?? [];

// "[256, 512]", "256x512" and "256 512" are one shape. A star is any size, and "[]" is a scalar.
function shapeTest(text) {
  const wanted = text.split(/[\s,x\u00d7[\]()]+/).filter(Boolean);
  return (shape) => {
    const sizes = shape ? shape.split(",") : [];
    return sizes.length === wanted.length && sizes.every((size, at) => wanted[at] === "*" || wanted[at] === size);
  };
}

function makeFilters(data) {
  const [labels, operators] = data.columns.map((column) => column.values);
  const groups = new Map(Object.entries(data.groups).map(([name, rows]) => [name, new Set(rows)]));
  let texts = null;

  function inFacet(key, test) {
    const { names, of_case: ofCase } = data.facets[key];
    const wanted = names.map(test);
    return Object.assign((row) => ofCase[row].some((index) => wanted[index]), key === "model" && { models: wanted });
  }

  const filters = {
    case: (id) => (row) => data.ids[row] === id,
    op: (name) => (row) => operators[row] === shortOperator(name),
    status: (name) => (row) => labels[row] === name || Boolean(groups.get(name)?.has(row)),
    model: (name) => inFacet("model", (other) => other === name),
    dtype: (name) => inFacet("dtype", (other) => other === name),
    flag: (name) => inFacet("flag", (other) => other === name),
    shape: (text) => inFacet("shape", shapeTest(text)),
    q: searchFor,
  };

  // A word that is a shape, or the whole name of something, means just that. Any other is looked for in all the text.
  function searchFor(term) {
    if (/^\[[\d\s,*]*\]$/.test(term)) return filters.shape(term);
    const word = shortOperator(term.toLowerCase().replace(/^torch\.(ops\.)?|,$/g, ""));
    // "add" is every overload of add, and the problem "swiglu" is both of its directions.
    const isOperator = (name) => [name, name.replace(/\.\w+$/, ""), name.replace(/^problem\.|\.\w+$/g, "")].includes(word);
    const named = new Set([...new Set(operators)].filter((name) => isOperator(name.toLowerCase())));
    if (named.size) return (row) => named.has(operators[row]);
    const status = [...groups.keys(), ...Object.keys(data.columns[0].tones)].find((name) => name.toLowerCase() === word);
    if (status) return filters.status(status);
    const isWord = (name) => fold(name) === fold(word) || fold(name).endsWith(`/${fold(word)}`);
    // No case need have a dtype for it to be one: "f16" must not find "bf16".
    if (/^(b?f|[biuc])\d{1,3}$/.test(word)) return filters.dtype(word);
    if (Object.hasOwn(data.dtype_names, word)) return filters.dtype(data.dtype_names[word]);
    const facet = ["dtype", "flag", "model"].find((key) => data.facets[key].names.some(isWord));
    if (facet) return inFacet(facet, isWord);
    texts ??= data.ids.map((id, row) => {
      const names = ["model", "flag"].flatMap((key) => namesOf(data, key, row));
      return fold([id, labels[row], operators[row], data.args[row], data.signatures[row], data.notes[row], ...names].join("\n"));
    });
    // A problem's axis, such as "tokens=512", is a whole word too.
    if (/^\w+=\w+$/.test(word)) return (row) => data.signatures[row].toLowerCase().split(/,? /).includes(word) || fold(data.notes[row]).includes(fold(word));
    return (row) => texts[row].includes(fold(word));
  }

  // A test for each filter that is set, and for each term of the search. `words` names it in a message.
  return (state) =>
    Object.keys(filters).filter((key) => state.get(key)).flatMap((key) => {
      const values = key === "q" ? searchTerms(state.get(key)) : [state.get(key)];
      return values.map((value) => Object.assign(filters[key](value), { words: key === "q" ? `"${value}"` : `${key} "${value}"` }));
    });
}

function whyNoMatch(tests, rows) {
  const unmatched = tests.find((test) => !rows.some(test));
  if (!unmatched) return `No case matches ${tests.map((test) => test.words).join(" and ")} together.`;
  return `No case matches ${unmatched.words}. Search for an operator, a model, a dtype, a status, a flag, a shape such as [256, *], or a word of a reason. The menus list this page's names.`;
}

function namesOf(data, key, row) {
  return data.facets[key].of_case[row].map((index) => data.facets[key].names[index]);
}
