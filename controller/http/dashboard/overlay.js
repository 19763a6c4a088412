// This module draws any metrics of some runs, with the runs overlaid in one chart for each metric.

import {getJson} from './api.js';
import {h, heading, hideTip, showTip} from './dom.js';
import {byName, number} from './format.js';

// A longer run is drawn as the means of several steps.
const MOST_POINTS = 500;
const USUAL_METRICS = ['critic/rewards/mean', 'train/loss', /^val-core\/.*\/(reward|loss)/, 'response_length/mean', 'actor/entropy'];

export const toneOf = (index) => index < 6 ? `var(--series-${index})` : `hsl(${index * 137.5 % 360} 55% 55%)`;

// A canvas knows nothing of CSS variables or themes.
function resolve(colour) {
  const probe = document.body.appendChild(h('i', {style: {color: colour}}));
  const resolved = getComputedStyle(probe).color;
  probe.remove();
  return resolved;
}

// This is an exponential moving average, corrected for its start. A sparse metric, such as that of a
// validation, is left as it is.
function smoothed(points, weight) {
  if (points.length < 20) return points;
  let [sum, share] = [0, 0];
  return points.map(([step, value]) => {
    [sum, share] = [weight * sum + value, weight * share + 1];
    return [step, sum / share];
  });
}

// Returns a row for each step, in which a run that lacks the metric has null.
function rowsOf(series) {
  const rows = new Map();
  series.forEach((points, i) => points.forEach(([step, value]) => {
    if (!rows.has(step)) rows.set(step, [step, ...series.map(() => null)]);
    rows.get(step)[i + 1] = value;
  }));
  return [...rows.values()].sort((one, other) => one[0] - other[0]);
}

// The ticks of a nearly flat curve differ only in their later digits.
const tickLabel = (value) => Math.abs(value) >= 1e-3 && Math.abs(value) < 1e5 ? `${Number(value.toPrecision(5))}` : number(value);

function drawChart(box, lines, weight, stride) {
  const rows = rowsOf(lines.map(({points}) => smoothed(points, weight)));
  const raw = lines.map(({points}) => new Map(points));
  const highlightCallback = (event, step, points, row) => {
    const values = lines.map((line, i) => ({...line, value: rows[row][i + 1], raw: raw[i].get(step)}));
    showTip(event, stride > 1 ? `mean of up to ${stride} steps, to step ${step}` : `step ${step}`,
      values.filter(({value}) => value !== null).sort((one, other) => other.value - one.value).slice(0, 20).map((line) => h('span',
        h('i.swatch', {style: {background: line.tone}}), `${number(line.raw)} `,
        number(line.value) !== number(line.raw) && `(smoothed ${number(line.value)}) `, line.label)));
  };
  // The other plugins, such as the legend, would put names into the page as HTML.
  Dygraph.PLUGINS = [Dygraph.Plugins.Axes, Dygraph.Plugins.Grid];
  return new Dygraph(box, rows, {
    labels: ['step', ...lines.map((_, i) => `${i}`)], colors: lines.map(({tone}) => resolve(tone)),
    connectSeparatedPoints: true, strokeWidth: 1.6, drawPoints: rows.length < 30, pointSize: 2.5,
    xRangePad: 6, yRangePad: 6, gridLineColor: resolve('var(--line)'), axisLineColor: resolve('var(--line)'),
    axisLabelFontSize: 11, highlightCallback, unhighlightCallback: hideTip,
    axes: {x: {drawGrid: false, axisLabelFormatter: (step) => Number.isInteger(step) ? `${step}` : ''},
           y: {axisLabelWidth: 50, axisLabelFormatter: tickLabel}},
  });
}

// Returns an element whose show(runs) takes summaries, each with a `label` and a `tone`.
export function overlay() {
  const picker = h('select', {'aria-label': 'Add a metric', onchange: () => choose([picker.value, ...chosen])});
  const smoothing = h('input', {type: 'range', min: 0, max: 0.99, step: 0.01, value: 0.6, 'aria-label': 'Smoothing', oninput: draw});
  const cards = h('div.overlays');
  const element = h('section.stack', h('div.line.controls', picker, h('label.line.dim', 'Smoothing', smoothing),
    h('span.dim', 'Drag to zoom, and double-click to zoom out.')), cards);
  const fetched = new Map();
  let [runs, chosen, isUsual, names, graphs, stride, drawn] = [[], [], true, [], [], 1, ''];

  function close() {
    for (const graph of graphs.splice(0)) graph.destroy();
  }

  function draw() {
    const zooms = new Map(graphs.filter((graph) => graph.isZoomed('x')).map((graph) => [graph.metric, graph.xAxisRange()]));
    close();
    cards.replaceChildren();
    const boxes = chosen.map((metric) => {
      const remove = h('button', {'aria-label': `Remove ${metric}`, onclick: () => choose(chosen.filter((own) => own !== metric))}, '×');
      return cards.appendChild(h('div.card.overlay', heading(metric, remove))).appendChild(h('div.canvas'));
    });
    chosen.forEach((metric, i) => {
      const lines = runs.map(({id, label, tone}) => ({label, tone, points: fetched.get(id)?.curves[metric] ?? []}))
        .filter(({points}) => points.length > 0);
      if (lines.length === 0) return boxes[i].append(h('p.empty', 'No run that is shown has this metric.'));
      graphs.push(Object.assign(drawChart(boxes[i], lines, smoothing.valueAsNumber, stride), {metric}));
      if (zooms.has(metric)) graphs.at(-1).updateOptions({dateWindow: zooms.get(metric)});
    });
  }

  async function load() {
    stride = Math.max(1, Math.ceil(Math.max(...runs.map((run) => run.step ?? 0)) / MOST_POINTS));
    const asked = {metrics: chosen.join('\n'), stride};
    const keys = runs.map((run) => JSON.stringify([run.id, run.metrics_bytes, asked]));
    await Promise.all(runs.map(async ({id}, i) => {
      if (fetched.get(id)?.key === keys[i]) return;
      fetched.set(id, {key: keys[i], curves: await getJson(`api/runs/curves?${new URLSearchParams({run: id, ...asked})}`)});
    }));
    if (drawn === keys.join() || !element.isConnected) return;
    drawn = keys.join();
    draw();
  }

  function choose(metrics) {
    [chosen, isUsual, picker.value] = [[...new Set(metrics)].slice(0, 64), false, ''];
    return load();
  }

  function show(shown) {
    runs = shown;
    const all = [...new Set(runs.flatMap((run) => Object.keys(run.latest)))].filter((name) => name !== 'step').sort(byName);
    if (all.join() !== names.join() || picker.length === 0)
      picker.replaceChildren(h('option', {value: ''}, 'Add a metric…'), ...all.map((name) => h('option', {value: name}, name)));
    names = all;
    const usual = USUAL_METRICS.map((own) => names.find((name) => own.test?.(name) ?? own === name)).filter(Boolean);
    if (isUsual) chosen = usual.length > 0 ? usual : names.slice(0, 4);
    return load();
  }
  return Object.assign(element, {show, close, redraw: draw});
}
