// Which cases a filter keeps. Each filter is a function from a value to a test of a row.

// The lake's "aten.mm.default" is shown as "mm".
const shortOperator = (name) => name.replace(/^aten\.|\.default$/g, "");
// So that "newly_failing" finds "newly failing".
const fold = (text) => spaced(text.toLowerCase());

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
    return (row) => ofCase[row].some((index) => wanted[index]);
  }

  const filters = {
    case: (id) => (row) => data.ids[row] === id,
    op: (name) => (row) => operators[row] === shortOperator(name),
    status: (name) => (row) => labels[row] === name || Boolean(groups.get(name)?.has(row)),
    model: (name) => inFacet("model", (other) => other === name),
    dtype: (name) => inFacet("dtype", (other) => other === name),
    flag: (name) => inFacet("flag", (other) => other === name),
    shape: (text) => inFacet("shape", shapeTest(text)),
    q: (text) => {
      const tests = (text.match(/\[[^[\]]*\]|[^\s[]+/g) ?? []).map(searchFor);
      return (row) => tests.every((test) => test(row));
    },
  };

  // A word that is a shape, or the whole name of something, means just that. Any other is looked for in all the text.
  function searchFor(term) {
    if (/^\[[\d\s,*]*\]$/.test(term)) return filters.shape(term);
    const word = shortOperator(term.toLowerCase());
    // "add" is every overload of add, and the problem "swiglu" is both of its directions.
    const isOperator = (name) => [name, name.replace(/\.\w+$/, ""), name.replace(/^problem\.|\.\w+$/g, "")].includes(word);
    const named = new Set([...new Set(operators)].filter((name) => isOperator(name.toLowerCase())));
    if (named.size) return (row) => named.has(operators[row]);
    const status = [...groups.keys(), ...Object.keys(data.columns[0].tones)].find((name) => name.toLowerCase() === word);
    if (status) return filters.status(status);
    const isWord = (name) => name.toLowerCase() === word || name.toLowerCase().endsWith(`/${word}`);
    // No case need have a dtype for it to be one: "f16" must not find "bf16".
    if (/^(b?f|[biuc])\d{1,3}$/.test(word)) return filters.dtype(word);
    const facet = ["dtype", "flag", "model"].find((key) => data.facets[key].names.some(isWord));
    if (facet) return inFacet(facet, isWord);
    texts ??= data.ids.map((id, row) => {
      const names = ["model", "flag"].flatMap((key) => namesOf(data, key, row));
      return fold([id, labels[row], operators[row], data.args[row], data.notes[row], ...names].join("\n"));
    });
    // A problem's axis, such as "tokens=512", is a whole word too.
    if (/^\w+=\w+$/.test(word)) return (row) => data.args[row].toLowerCase().split(" ").includes(word) || fold(data.notes[row]).includes(fold(word));
    return (row) => texts[row].includes(fold(word));
  }

  return filters;
}

function namesOf(data, key, row) {
  return data.facets[key].of_case[row].map((index) => data.facets[key].names[index]);
}
