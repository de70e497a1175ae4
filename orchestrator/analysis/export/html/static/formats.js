// How figures are written, under the names of table.py's Format.

const whole = (count) => Math.round(count).toLocaleString("en");
const plain = (value) => (value >= 1000 ? whole(value) : String(Number(value.toPrecision(3))));
const signed = (value, text) => (value < 0 ? text : `+${text}`);

function scaled(value, units) {
  const power = units.findLastIndex((_, step) => !step || value >= 1000 ** step);
  return `${plain(value / 1000 ** power)} ${units[power]}`;
}

const FORMATS = {
  whole,
  nonzero: (count) => (count ? whole(count) : ""),
  amount: (value) => (value >= 100 ? whole(value) : value.toPrecision(3)),
  times: (ratio) => `${ratio < 0.01 ? ratio.toPrecision(1) : ratio.toFixed(2)}x`,
  // A share never rounds up to all, or down to none.
  share: (part) => (part > 0.999 && part < 1 ? ">99.9%" : part > 0 && part < 0.001 ? "<0.1%" : `${(100 * part).toFixed(1)}%`),
  percent: (change) => signed(change, `${(100 * change).toFixed(1)}%`),
  change: (ratio) => ratio === 1 ? "0%" : signed(ratio - 1, `${Number((100 * (ratio - 1)).toFixed(1))}%`),
  size: (count) => scaled(count, ["B", "kB", "MB", "GB", "TB"]),
  duration: (microseconds) => scaled(microseconds, ["µs", "ms", "s"]),
};

// Ticks are round numbers, and need no trailing zeros.
const TICK_FORMATS = { ...FORMATS, amount: (value) => String(Number(value.toPrecision(7))), times: (ratio) => `${plain(ratio)}x` };
