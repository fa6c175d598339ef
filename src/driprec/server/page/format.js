const createFormatter = (options) => {
  const { format } = new Intl.NumberFormat("en", options);
  return (value) => (value == null ? "–" : format(value));
};
const twoDigits = { minimumSignificantDigits: 2, maximumSignificantDigits: 2 };
const formatSmallPercent = createFormatter({ style: "percent", ...twoDigits });
const formatWholePercent = createFormatter({ style: "percent" });
const dateFormat = new Intl.DateTimeFormat("en-GB", { dateStyle: "medium", timeZone: "UTC" });

export const formatCount = createFormatter({ maximumFractionDigits: 0 });
export const formatPrecisePercent = createFormatter({ style: "percent", maximumSignificantDigits: 3 });
export const formatRatio = createFormatter({ minimumFractionDigits: 1, maximumFractionDigits: 1 });
export const formatDate = (date) => (date ? dateFormat.format(new Date(date)) : "–");
export const formatQuantity = (count, noun) => `${formatCount(count)} ${noun}${count === 1 ? "" : "s"}`;
export const getItemName = (item) => item.title || `Item ${item.item}`;

export function formatPercent(share) {
  if (share > 0 && share < 0.0001) return "<0.01%";
  return share > 0 && share < 0.1 ? formatSmallPercent(share) : formatWholePercent(share);
}

export function formatPoints(difference) {
  const points = Number((100 * difference).toPrecision(2));
  return `${points} point${points === 1 ? "" : "s"}`;
}

// The server's messages name parameters by their keywords. The console names the form fields instead.
const FIELD_LABELS = new Map([
  ["budgets", "“Messages”"],
  ["campaign", "“Campaign name”"],
  ["exclude", "the opt-out list"],
  ["k", "“List length”"],
  ["max_per_domain", "“At most, per domain”"],
  ["min_per_domain", "“At least, per domain”"],
  ["user_column", "“Column with the ids”"],
  ["values", "“Value of an adopter”"],
]);
export const formatMessage = (message) => message.replace(/`(\w+)`/g, (match, name) => FIELD_LABELS.get(name) ?? match);
