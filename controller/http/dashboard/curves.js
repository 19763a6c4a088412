// This module draws a small line chart for each of a job's curves.

import {h, hideTip, showTip, svg} from './dom.js';
import {number} from './format.js';

// Formats points for an SVG polyline. The SVG is stretched to fill its box, so coordinates are
// percentages.
const plot = (points) => points.map(([x, y]) => `${x.toFixed(2)},${y.toFixed(2)}`).join(' ');

function chart({steps, values, stride}) {
  const [low, high] = [Math.min(...values), Math.max(...values)];
  const [first, last] = [steps[0], steps.at(-1)];
  const points = values.map((value, i) => [
    last > first ? 100 * (steps[i] - first) / (last - first) : 100,
    high > low ? 100 * (high - value) / (high - low) : 50,
  ]);
  const dot = h('i.dot');
  const mark = (i) => Object.assign(dot.style, {left: `${points[i][0]}%`, top: `${points[i][1]}%`});
  mark(points.length - 1);

  const onpointermove = (event) => {
    const box = event.currentTarget.getBoundingClientRect();
    const x = 100 * (event.clientX - box.left) / box.width;
    const i = points.reduce((best, point, j) => Math.abs(point[0] - x) < Math.abs(points[best][0] - x) ? j : best, 0);
    mark(i);
    showTip(event, number(values[i]), stride > 1 ? `mean of up to ${stride} steps, to step ${steps[i]}` : `step ${steps[i]}`);
  };
  const onpointerleave = () => {
    mark(points.length - 1);
    hideTip();
  };
  return h('div.chart',
    h('div.axis.y', h('span', number(high)), h('span', number(low))),
    h('div.plot', {onpointermove, onpointerleave},
      svg('svg', {viewBox: '0 0 100 100', preserveAspectRatio: 'none'},
        svg('polygon', {points: plot([[points[0][0], 100], ...points, [100, 100]])}),
        svg('polyline', {points: plot(points)})),
      dot),
    h('div.axis.x', h('span', first), h('span', last)));
}

export function drawCurves(curves) {
  return curves.map((curve, i) => h('div.card.figure', {style: {'--tone': `var(--series-${i % 6})`}},
    h('h2', curve.name),
    h('div.value', curve.values.length > 0 ? number(curve.latest) : '–'),
    curve.values.length > 0 && chart(curve)));
}
