// This module assembles the two pages that read run folders: the comparison of runs, and one run.

import {getJson} from './api.js';
import {h, heading, panel, settingChips} from './dom.js';
import {byName, count, moment, number} from './format.js';
import {overlay, toneOf} from './overlay.js';
import {sampleBrowser} from './samples.js';

// Only this many runs are drawn at first, the newest ones.
const MOST_SHOWN = 20;

const coreMetricsOf = (run) => Object.keys(run.latest).filter((name) => name.startsWith('val-core/')).sort(byName);

function validationRewardOf(run) {
  const rewards = coreMetricsOf(run).filter((name) => name.includes('/reward/mean@')).map((name) => run.latest[name]).filter(Number.isFinite);
  return rewards.length > 0 ? rewards.reduce((sum, own) => sum + own) / rewards.length : null;
}

// Returns, for each run, its values of the settings that are not the same in all runs.
function differingSettings(runs) {
  const known = runs.map((run) => run.settings).filter((settings) => Object.keys(settings).length > 0);
  const differs = (key) => key !== 'name' && known.some((settings) => settings[key] !== known[0][key]);
  const keys = [...new Set(known.flatMap(Object.keys))].filter(differs);
  return runs.map(({settings}) => Object.fromEntries(keys.filter((key) => key in settings).map((key) => [key, settings[key]])));
}

function drawRuns(rows, toggle) {
  const columns = ['', 'Run', 'Settings that differ', 'Step', 'Reward', 'Validation', 'Started', 'Last change'];
  return [
    heading('Runs', count(rows.length, 'run')),
    h('div.scroll', h('table.runs', h('tr', columns.map((name) => h('th', name))), rows.map((row) => h('tr',
      h('td', h('input', {type: 'checkbox', 'aria-label': `Draw ${row.id}`, style: {'accent-color': row.tone},
                          onchange: (event) => toggle(row.id, event.target.checked), ...(row.isShown && {checked: ''})})),
      h('td.name', h('a', {href: `#run=${encodeURIComponent(row.id)}`}, row.name), h('div.id', row.folder)),
      h('td', settingChips(row.settings)),
      [row.step ?? '–', number(row.reward), number(row.validation), moment(row.started), moment(row.changed)].map((text) => h('td.number', text)))))),
  ];
}

export function runsPage() {
  const choices = new Map();
  const charts = overlay();
  const table = panel('section.card', (rows) => drawRuns(rows, (id, isShown) => {
    choices.set(id, isShown);
    show();
  }));
  let runs = [];

  function show() {
    const newest = runs.toSorted((one, other) => byName(`${other.started}`, `${one.started}`)).slice(0, MOST_SHOWN);
    const differing = differingSettings(runs);
    const rows = runs.map((run, i) => ({
      id: run.id, name: run.settings.name ?? run.id, folder: run.folder, step: run.step, started: run.started, changed: run.changed,
      reward: run.latest['critic/rewards/mean'], validation: validationRewardOf(run), settings: differing[i],
      tone: toneOf(i), isShown: choices.get(run.id) ?? newest.includes(run)}));
    table.show(rows);
    return charts.show(runs.map((run, i) => ({...run, label: run.id, tone: rows[i].tone})).filter((_, i) => rows[i].isShown));
  }

  async function refresh() {
    runs = await getJson('api/runs');
    await show();
  }
  document.title = 'runs · rankherd';
  return {element: h('div.stack', table, charts), refresh, close: charts.close, redraw: charts.redraw};
}

function drawValidation(rows) {
  return [
    heading('Latest validation'),
    h('table', h('tr', h('th', 'Source and measure'), h('th', 'Value'), h('th', '95% interval')),
      rows.map(({name, value, low, high}) => h('tr', h('td', name), h('td', number(value)),
        h('td.dim', Number.isFinite(low) ? `${number(low)} to ${number(high)}` : '–')))),
  ];
}

export function runPage(id) {
  const head = panel('section.headline', ({name, facts}) => h('div.title', h('h1', name), h('div.id', facts)));
  const validation = panel('section.card.validation', drawValidation);
  const settings = panel('section.card.settings', (all) => [
    heading('Settings'), h('dl', Object.entries(all).map(([key, value]) => [h('dt', key), h('dd.id', value)]))]);
  const [charts, samples] = [overlay(), sampleBrowser(id)];

  async function refresh() {
    const [run] = await getJson(`api/runs?${new URLSearchParams({run: id})}`);
    const name = run.settings.name ?? id;
    document.title = `${name} · rankherd`;
    head.show({name, facts: [run.folder, count(run.step ?? 0, 'step'), `started ${moment(run.started)}`].join(' · ')});
    const rows = coreMetricsOf(run).map((metric) => metric.slice('val-core/'.length)).map((own) => ({
      name: own, value: run.latest[`val-core/${own}`], low: run.latest[`val-interval/${own}/low`], high: run.latest[`val-interval/${own}/high`]}));
    validation.show(rows.length > 0 ? rows : null);
    settings.show(Object.keys(run.settings).length > 0 ? run.settings : null);
    await Promise.all([charts.show([{...run, label: '', tone: toneOf(0)}]), samples.show(run)]);
  }
  return {element: h('div.stack', head, charts, h('div.pair', validation, settings), samples), refresh, close: charts.close, redraw: charts.redraw};
}
