// Numbers and times for people.

const SIZE_UNITS = ["B", "kB", "MB", "GB", "TB"];
const SECONDS_IN = { day: 86400, hour: 3600, minute: 60 };
const threeDigits = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 });
const relative = new Intl.RelativeTimeFormat("en");

export const number = (value) => threeDigits.format(value);

export function size(bytes) {
  const power = Math.min(Math.floor(Math.log10(bytes || 1) / 3), SIZE_UNITS.length - 1);
  return `${number(bytes / 1000 ** power)}\u00a0${SIZE_UNITS[power]}`;
}

export function ago(time) {
  const seconds = (Date.now() - Date.parse(time)) / 1000;
  const unit = Object.keys(SECONDS_IN).find((name) => seconds >= SECONDS_IN[name]);
  return unit ? relative.format(-Math.floor(seconds / SECONDS_IN[unit]), unit) : "just now";
}

export const facts = (...parts) => parts.filter(Boolean).join("\u00a0· ");
