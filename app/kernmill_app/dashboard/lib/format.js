// Display formatting of numbers, times and API identifiers.

const MISSING_TEXT = "–";
// One locale for numbers, so that they match the API's own text and what the forms accept.
const createFormatter = (options) => new Intl.NumberFormat("en-US", options).format;
const formatInteger = createFormatter({ maximumFractionDigits: 0 });
const formatSignificant = createFormatter({ maximumSignificantDigits: 4 });
const useUnicodeMinus = (text) => text.replace("-", "−");

export function formatNumber(value) {
  if (value == null) return MISSING_TEXT;
  const magnitude = Math.abs(value);
  if (magnitude && (magnitude < 1e-3 || magnitude >= 1e9))
    return useUnicodeMinus(value.toExponential(1).replace(".0e", "e"));
  return useUnicodeMinus(magnitude >= 1000 ? formatInteger(value) : formatSignificant(value + 0));
}

/** Formats four significant digits with trailing zeros, so that a column aligns. */
export function formatPrecise(value) {
  const magnitude = Math.abs(value);
  return magnitude >= 1e-3 && magnitude < 999.9
    ? useUnicodeMinus(value.toPrecision(4))
    : formatNumber(value);
}

/** Formats three decimals for 0 and for magnitudes in [0.001, 10). */
export function formatScore(value) {
  const magnitude = Math.abs(value);
  return value != null && magnitude < 10 && (magnitude >= 1e-3 || !magnitude)
    ? useUnicodeMinus(value.toFixed(3))
    : formatPrecise(value);
}

/** Returns the formatter for `metric`. Error metrics are in target units, which can be small. */
export const getMetricFormatter = (metric) =>
  ["rmse", "mae"].includes(metric) ? formatPrecise : formatScore;

export const formatSigned = (value) => (value > 0 ? "+" : "") + formatScore(value);

/** Returns a formatter with a fixed decimal count, chosen for values up to `maxMagnitude`. */
export function createFixedFormatter(maxMagnitude, signDisplay = "negative") {
  const decimals = Math.min(12, Math.max(0, 3 - Math.floor(Math.log10(maxMagnitude || 1))));
  const format = createFormatter({
    minimumFractionDigits: decimals,
    maximumFractionDigits: decimals,
    signDisplay,
  });
  return (value) => useUnicodeMinus(format(value));
}

export const formatInterval = ([low, high], format = formatScore) =>
  `${format(low)} to ${format(high)}`;

export function formatPercent(share) {
  if (share > 0 && share < 0.01)
    return share < 1e-5 ? "< 0.001%" : `${(100 * share).toPrecision(2)}%`;
  return `${(100 * share).toFixed(1)}%`;
}

export const formatCount = (n, noun, plural = `${noun}s`) =>
  `${formatInteger(n)} ${n === 1 ? noun : plural}`;

export function formatBytes(size) {
  const unitIndex = Math.min(3, Math.floor(Math.log10(size || 1) / 3));
  return `${+(size / 1000 ** unitIndex).toPrecision(3)} ${["bytes", "kB", "MB", "GB"][unitIndex]}`;
}

export function formatDuration(seconds) {
  if (seconds == null) return MISSING_TEXT;
  if (seconds < 1) return `${Math.round(1000 * seconds)} ms`;
  if (seconds < 60) return `${seconds.toFixed(1)} s`;
  const minutes = Math.floor(seconds / 60);
  if (minutes < 60) return `${minutes} min ${Math.floor(seconds % 60)} s`;
  return `${Math.floor(minutes / 60)} h ${minutes % 60} min`;
}

/** Formats an estimate in the largest unit that it has two of. */
export function formatRemainingTime(seconds) {
  const [unitSeconds, unit] = seconds < 120 ? [1, "s"] : seconds < 7200 ? [60, "min"] : [3600, "h"];
  return `About ${Math.max(1, Math.round(seconds / unitSeconds))} ${unit} left`;
}

export const formatDateTime = (time) =>
  new Date(time).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "short" });

export function formatRelativeTime(time) {
  const minutes = Math.floor((Date.now() - new Date(time)) / 60_000);
  if (minutes < 1) return "just now";
  if (minutes < 60) return `${minutes} min ago`;
  if (minutes < 24 * 60) return `${Math.floor(minutes / 60)} h ago`;
  return new Date(time).toLocaleDateString(undefined, { dateStyle: "medium" });
}

/** Ids start with a timestamp, so the suffix is what distinguishes them. */
export const shortenId = (id) => id.slice(-7);

const DISPLAY_NAMES = new Map(
  Object.entries({
    roc_auc: "ROC AUC",
    rmse: "RMSE",
    mae: "MAE",
    mape: "MAPE",
    r2: "R²",
    one_class: "Outlier detection",
    cv: "Cross-validation",
    nested_cv: "Nested cross-validation",
    holdout: "Held-out set",
    minmax: "Min-max",
    rbf: "Gaussian",
    uniform_weights: "Equal kernel weights",
    adaboost: "AdaBoost",
    epsilon_insensitive: "Epsilon-insensitive",
    cpu: "CPU",
    cuda: "GPU",
  }),
);

/** Formats an API identifier, such as a metric or a status. Do not use it for user data. */
export const formatName = (name) =>
  DISPLAY_NAMES.get(name) ?? name[0].toUpperCase() + name.slice(1).replaceAll("_", " ");

const POSITIVE_CLASS_METRICS = ["f1", "precision", "recall", "average_precision"];

/** Names a metric, and the class that it refers to if there is one. */
export const formatMetricName = (metric, positiveClass) =>
  positiveClass != null && POSITIVE_CLASS_METRICS.includes(metric)
    ? `${formatName(metric)} of ${positiveClass}`
    : formatName(metric);

export const formatInlineName = (name) =>
  DISPLAY_NAMES.get(name) ?? name.replaceAll("_", " ").replace("f1", "F1");

/** Prefixes the numeric column names of a file that has no header row. */
export const formatColumnName = (name) => (/^[1-9]\d*$/.test(name) ? `Column ${name}` : name);

/** Returns the title of a job or model, which is its target column. */
export const formatTitle = (spec) =>
  spec.task === "one_class" ? "Outliers" : formatColumnName(spec.target ?? "label");

/** Lists the kernel types, followed by `kernelCount` if there are more kernels than types. */
export function formatKernels({ kernels }, kernelCount = 1) {
  if (!kernels) return "Automatic";
  const types = [...new Set(kernels.map((kernel) => kernel.type))].map(formatName);
  const name = types.length > 3 ? `Mix of ${types.length} types` : types.join(" + ");
  return kernelCount > types.length ? `${name} (${formatCount(kernelCount, "kernel")})` : name;
}

/** Like `formatKernels`, and notes whether any kernel has column scales. */
export const formatScaledKernels = (spec, kernelCount) =>
  formatKernels(spec, kernelCount) +
  (spec.kernels?.some(({ scales }) => scales) ? ", with column scales" : "");

/** Describes the meaning of a higher score. For classification, `label` is the positive class. */
export function describePositiveScore({ task, spec }, label) {
  if (task === "classification") return `favours ${formatTitle(spec)} = ${label}`;
  if (spec.target_transform === "log") return `raises the logarithm of ${formatTitle(spec)}`;
  return task === "regression" ? `raises ${formatTitle(spec)}` : "is more usual";
}

/** Formats one value of a dataset. */
export const formatCell = (value, missing = MISSING_TEXT) =>
  typeof value === "number" ? formatExact(value) : String(value ?? missing);

/** Formats data values, such as years and thresholds, that `formatNumber` would round. */
export const formatExact = (value) =>
  useUnicodeMinus(String(+value.toPrecision(Number.isInteger(value) ? 17 : 7)));
