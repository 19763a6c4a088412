// This module formats numbers, durations and names for display.

export function number(value) {
  if (typeof value !== 'number') return '–';
  const size = Math.abs(value);
  if (size >= 1e5) return value.toLocaleString('en', {notation: 'compact', maximumSignificantDigits: 3});
  if (size >= 100) return Math.round(value).toLocaleString('en');
  return size > 0 && size < 1e-3 ? value.toExponential(1) : String(Number(value.toPrecision(3)));
}

export function duration(seconds) {
  if (seconds < 1) return `${Math.round(seconds * 1000)} ms`;
  if (seconds < 60) return `${seconds.toFixed(seconds < 10 ? 1 : 0)} s`;
  const minutes = Math.floor(seconds / 60);
  if (minutes < 60) return `${minutes} min ${Math.floor(seconds % 60)} s`;
  return `${Math.floor(minutes / 60)} h ${minutes % 60} min`;
}

export function moment(timestamp) {
  const time = new Date(timestamp ?? NaN);
  const parts = {month: 'short', day: 'numeric', hour: '2-digit', minute: '2-digit', hourCycle: 'h23'};
  return Number.isNaN(time.getTime()) ? '–' : time.toLocaleString('en', parts);
}

export const percent = (share) => `${Math.round(100 * share)}%`;

export const gibibytes = (used, all) => `${(used / 2 ** 30).toFixed(1)} / ${Math.round(all / 2 ** 30)} GiB`;

export const count = (many, noun) => `${many.toLocaleString('en')} ${noun}${many === 1 ? '' : 's'}`;

export const labelOf = (actor) => `${actor.role}/${actor.rank}`;

// Compares names in natural order, so that n2 comes before n10.
export const byName = new Intl.Collator('en', {numeric: true}).compare;

// Returns how long the job has run, or how long it has waited if it has not started.
export function age(job) {
  const end = job.ended ? Date.parse(job.ended) : Date.now();
  return duration(Math.max(end - Date.parse(job.started ?? job.submitted), 0) / 1000);
}

// Expands a compact list such as "policy/0-2,5, reward/0" to one ROLE/RANK label for each actor.
export function expandActors(list) {
  const labels = [];
  for (const [, role, ranges] of list.matchAll(/([\w.-]+)\/([\d,-]*\d)/g)) {
    for (const range of ranges.split(',')) {
      const [first, last = first] = range.split('-').map(Number);
      for (let rank = first; rank <= last; ++rank) labels.push(`${role}/${rank}`);
    }
  }
  return labels;
}
